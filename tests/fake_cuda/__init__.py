"""Runs workers on a stand-in for a GPU, and compiles what they launch. It needs torch's CUDA build.

    make test-fake-cuda                                       # all
    make test-fake-cuda ARGS='-k llama-h100'                  # one case of cases.py
    make test-fake-cuda ARGS='-k "not compiled"'              # without the compiler
    make test-fake-cuda ARGS='--every-variant -k mixtral'     # with each shape, and not each path, compiled
    python -m tests.fake_cuda llama-h100 'long prefill'       # prints what a step asks of the card

A new kernel needs no entry here, as long as some case launches it.
"""


def assert_none(findings):
    """Lists them all, each on a line, where pytest would cut them short."""
    __tracebackhide__ = True
    lines = sorted(set(map(str, findings)))
    assert not lines, "\n".join(["", *lines])
