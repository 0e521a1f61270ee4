"""The `kvbaton` command, with steps that misbehave when a prompt starts with one of these tokens."""

import time

SLOW, STUCK = 491, 492
SLOW_S = 7

if __name__ == "__main__":
    from engine.runner.runner import Runner
    from kvbaton.cli.main import main

    def run(self, spans, ahead=None, real=Runner.run):
        first = {span.tokens[0] for span in spans if span.start == 0}
        time.sleep(3600 if STUCK in first else SLOW_S if SLOW in first else 0)
        return real(self, spans, ahead)

    Runner.run = run
    main()
