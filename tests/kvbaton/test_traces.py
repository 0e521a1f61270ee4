import json
import math
import random

import pytest

from common.errors import UserError
from kvbaton import files
from kvbaton.traces import TraceRow, read_trace

HEADER = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
AZURE = HEADER + "2023-11-16 23:59:59.5000000,4808,10\n2023-11-17 00:00:01.7500000,34,0\n"
MOONCAKE = (
    '{"timestamp": 3500, "input_length": 600, "output_length": 5, "hash_ids": [0, 2]}\n'
    '{"timestamp": 1000, "input_length": 513, "output_length": 7, "hash_ids": [0, 1]}\n'
)
ARRAY = json.dumps([json.loads(line) for line in MOONCAKE.splitlines()], indent=2)
BURSTGPT = (
    "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
    "5,ChatGPT,4808,10,4818,Conversation log\n7.25,GPT-4,34,0,34,API log\n"
)


def dated(first, second):
    return f'{HEADER}"{first}",4808,10\n"{second}",34,0\n'


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "trace"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_trace(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        MOONCAKE,
        ARRAY,
        ARRAY.replace("\n", ""),
        "\ufeff" + MOONCAKE.upper().replace("\n", "\r\n\r\n"),
        'timestamp,input_length,output_length,hash_ids\n3500,600,5,"[0, 2]"\n1000,513,7,"[0, 1]"',
    ],
)
def test_mooncake_rows_are_sorted_and_start_at_zero(read, text):
    assert read(text) == [TraceRow(0, 513, 7, (0, 1)), TraceRow(2.5, 600, 5, (0, 2))]


@pytest.mark.parametrize(
    "text",
    [
        AZURE,
        "\ufeff" + AZURE.lower().replace("\n", "\r\n"),
        AZURE.replace(",", "\t"),
        AZURE.replace(",", ";").replace(".", ",").replace("4808", "4.808"),
        AZURE.replace("4808", '"4,808"').replace("34", " 3.4E+01 "),
        "Requests, by day\n\n" + AZURE.replace("\n", "\n,,\n") + HEADER,
        AZURE.replace("2023-11-16", "16.11.2023").replace("2023-11-17", "17.11.2023"),
        HEADER + "11/16/2023 11:59:59.5 PM,4808,10\n11/17/2023 12:00:01.75 AM,34,0",
        HEADER + "2023-11-16T23:59:59.5Z,4808,10\n2023-11-17T01:00:01.75+01:00,34,0",
        "Generated Tokens,id,Timestamp,context_tokens\n10,a,0,4808\n0,b,2250,34",
        "[draft] {week 46}\n" + AZURE,
        BURSTGPT,
        BURSTGPT.replace("5,", "5.125,", 1).replace("7.25", "7.375"),
        BURSTGPT.replace("5,", "0.125,", 1).replace("7.25", "2.375").replace(",", ";"),
        HEADER + '"1,000,000",4808,10\n1 002 250,34,0',
        HEADER + "1E+03,4808,10\n3.25e3,34,0",
        '[{"Timestamp": 5, "Request tokens": 4808, "Response tokens": 10},'
        ' {"Timestamp": 7.25, "Request tokens": 34, "Response tokens": 0}]',
        dated("Nov 1, 2023 11:59:59.5 PM", "November 2nd, 2023 12:00:01.75 am"),
        dated("01-Nov-23 23:59:59.5", "02-Nov-23 00:00:01.75"),
        dated("2023/11/01 23:59:59.5", "2023/11/02 00:00:01.75"),
        dated("Wed, 01 Nov 2023 23:59:59.5 GMT", "Thu Nov 02 2023 01:00:01.75 GMT+0100"),
        dated("Wed Nov 1 23:59:59.5 PST 2023", "Thu Nov 2 00:00:01.75 PST 2023"),
    ],
)
def test_azure_rows_are_the_same_however_they_were_saved(read, text):
    assert read(text) == [TraceRow(0, 4808, 10), TraceRow(2.25, 34, 0)]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is not a trace"),
        (HEADER, "has no requests"),
        (AZURE.encode("utf-16"), "not UTF-8"),
        ("title\n" + AZURE + "2023-11-17 00:00:02,-3,1", "line 5: '-3' is not a number of tokens"),
        (AZURE + "2023-11-17 00:00:02,3.5,1", "line 4: '3.5' is not a number of tokens"),
        (AZURE + "2023-11-17 00:00:02,3", "line 4: it has no output_length, GeneratedTokens or"),
        (AZURE + "2023-11-17 00:00:02,4,808,1", "line 4: it has 4 cells"),
        (AZURE + "01/02/2024 00:00:02,3,1", "line 4: '01/02/2024 00:00:02' may have the day or the month"),
        (AZURE + "17:03.9,3,1", "line 4: '17:03.9' lacks a day"),
        (dated("Nov 2023 18:17:03", ""), "line 2: 'Nov 2023 18:17:03' lacks a day, a month or a year"),
        (dated("Nov 16 18:17:03", ""), "line 2: 'Nov 16 18:17:03' lacks"),
        (dated("1.2.23 18:17:03", ""), "line 2: '1.2.23 18:17:03' may have the day or the month"),
        (dated("Nov 31, 2023 18:17", ""), "line 2: 'Nov 31, 2023 18:17' is neither"),
        (
            dated("5 Nov 2023 01:59 PDT", "5 Nov 2023 01:00 PST"),
            "line 3: .* mix dates in PDT with dates in PST",
        ),
        (ARRAY.replace("513", "-1"), "item 2: -1 is not a number of tokens"),
        (ARRAY[:-1], "truncated"),
        ("[]", "has no requests"),
        (BURSTGPT.replace("Total tokens", "input_length"), "'Request tokens' and 'input_length'"),
        (BURSTGPT.replace("Conversation", '"Conversation'), "line 2: .*quote"),
        (BURSTGPT.replace("7.25", "1.180").replace(",", ";"), "line 3: the dot in '1.180' may part"),
        (HEADER + "1.70016E+12,4,1", "line 2: .* has lost digits"),
        (HEADER + "0,4.000,1", "line 2: the dot in '4.000' may part"),
        (HEADER + '"3,500",4,1', "line 2: the comma in '3,500' may part"),
        (AZURE + "5,3,1", "line 4: the timestamps mix"),
        (MOONCAKE + '{"timestamp": 1', "line 3: .* one JSON object on each line"),
        (MOONCAKE.replace("3500", "1e999"), "line 1"),
        (MOONCAKE.replace("[0, 1]", '["a"]'), "line 2: hash_ids"),
    ],
)
def test_a_bad_trace_is_refused_with_its_line_and_cause(read, content, message):
    with pytest.raises(UserError, match=message):
        read(content)


def test_a_file_that_is_missing_or_too_large_is_refused(read, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="cannot read"):
        read_trace(tmp_path / "absent")
    monkeypatch.setattr(files, "MAX_BYTES", len(AZURE) - 1)
    with pytest.raises(UserError, match="over the limit"):
        read(AZURE)


PIECES = [*'{}[]",;:.-+/ \t\n\r\0\\TZe9\u0663\u00b2\u2028', "null", "true", "nan", "inf", "1e999", "\\ud800"]
PIECES += [" Nov ", " PM", " PST", "+99:99", " 99h ", "0001-01-01", "9" * 30]
PIECES += ["9" * 5000, "[" * 5000, "1," * 5000]


@pytest.mark.filterwarnings("error")
def test_a_damaged_trace_is_read_or_refused_and_nothing_else(read):
    rng, accepted = random.Random(0), 0
    named = dated("Nov 16, 2023 11:59:59 PM +01:00", "17/11/2023 00:00:01,5")
    for _ in range(1500):
        text = rng.choice([MOONCAKE, ARRAY, AZURE, BURSTGPT, named])
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(text) // 4, len(text))
            text = text[:at] + rng.choice(["", *PIECES]) + text[at + rng.choice([0, 0, 1, 4]) :]
        try:
            rows = read(text)
        except UserError as error:
            assert len(str(error)) < 600
            continue
        accepted += 1
        assert rows[0].at == 0
        assert all(math.isfinite(row.at) and min(row[:3]) >= 0 for row in rows)
    assert accepted > 100
