"""The `kvbaton` command, with a CPU that is given its next step early, as a GPU is."""

if __name__ == "__main__":
    from engine.runner.runner import Runner
    from kvbaton.cli.main import main

    def run(self, spans, ahead=None, real=Runner.run):
        if ahead:
            print("a step ahead", flush=True)
        return real(self, spans, ahead)

    Runner.run, Runner.runs_ahead = run, True
    main()
