"""What cannot be read never becomes a well-formed call with other arguments."""

import pytest

from tests.loadbalancer.styles import RAW, go_on, pairs, template, template_of

ITEMS = "{% for x in v %}<item>{{ x }}</item>{% endfor %}"


@pytest.mark.parametrize(
    "value",
    [
        "{{ v | e if v is string else v | tojson }}",
        "{{ v | replace('&', '&amp;') if v is string else v | tojson }}",
        "{{ v | indent if v is string else v | tojson }}",
        "{{ v | urlencode if v is string else v | tojson }}",
        "{% if v is boolean %}{{ 'yes' if v else 'no' }}{% else %}" + RAW + "{% endif %}",
        "{% if v is iterable and v is not string %}" + ITEMS + "{% else %}{{ v }}{% endif %}",
    ],
)
def test_a_template_with_a_notation_of_its_own_has_no_known_format(value):
    def calls(value):
        source = template("<use>{{ f.name }}" + pairs("<k>{{ k }}</k><v>" + value + "</v>") + "</use>")
        return template_of(source).learnt(go_on).format.calls

    assert calls(RAW) and not calls(value)
