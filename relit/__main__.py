"""The `relit` command. It imports torch only once signals are held and a command needs it."""

import os
import sys
from argparse import ArgumentError
from importlib import import_module
from pathlib import Path
from types import ModuleType

from relit import RelitError, __version__, hold_signals
from relit.commands import startup
from relit.commands.suggestions import did_you_mean

_USAGE = """\
usage: relit COMMAND [options]        relit COMMAND --help lists the options

  check     download the model, cache the data and report on it, without training
  fit       train, evaluate and export; run it again to resume
  validate  score the validation data
  test      score the test data
  predict   write predictions for data without labels
  export    write a run's or a checkpoint's weights as a folder for from_pretrained
  sweep     fit a grid of settings and seeds, in turn or as a SLURM job array
  status    show the state of runs, or one run's step, restarts and latest metrics
  compare   make a table of runs, with means over seeds and the best marked
  recipes   list the shipped configs, notebooks and examples, or copy some out to edit
  render    draw a text as a pixel model sees it

example: relit recipes qa-demo && relit fit --config configs/qa-demo.yaml"""
_TRAINER_COMMANDS = ("fit", "validate", "test", "predict")
_OTHER_COMMANDS = {
    "status": "relit.commands.status",
    "compare": "relit.commands.compare",
    "recipes": "relit.commands.recipes",
    "export": "relit.workflow.exporting",
    "render": "relit.commands.render",
}


def _imported(name: str) -> ModuleType:
    with startup.importing():
        return import_module(name)


def _prepare_for_a_config() -> None:
    sys.path.append(str(Path.cwd()))  # For the user's own classes.
    startup.share_busy_cores()
    with startup.importing():  # Quietening imports transformers.
        import_module("relit.commands.console").quieten()


def main() -> None:
    command = sys.argv[1] if sys.argv[1:] else "--help"
    try:
        if command in ("-h", "--help", "--version"):
            print(__version__ if command == "--version" else _USAGE)
        elif command in _OTHER_COMMANDS:
            _imported(_OTHER_COMMANDS[command]).main(sys.argv[2:])
        elif command in _TRAINER_COMMANDS:
            hold_signals()
            _prepare_for_a_config()
            with import_module("relit.experiments.points").standing_for_its_config(sys.argv):
                _imported("relit.cli").RelitCLI()
        elif command == "sweep":
            if not any(argument.startswith("--slurm") for argument in sys.argv):
                hold_signals()
            environment = dict(os.environ)
            _prepare_for_a_config()
            _imported("relit.workflow.sweeping").main(sys.argv[2:], environment)
        elif command == "check":
            _prepare_for_a_config()
            _imported("relit.workflow.check.command").main(sys.argv[2:])
        else:
            hint = did_you_mean(command, [*_TRAINER_COMMANDS, *_OTHER_COMMANDS, "check", "sweep"])
            raise RelitError(f"there is no command {command!r}{hint}; see relit --help")
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        message = import_module("relit.commands.console").one_line(error)
        if message is None:
            raise
        print(f"relit: error: {message}", file=sys.stderr)
        sys.exit(2 if isinstance(error, ArgumentError) else 1)


if __name__ == "__main__":
    main()
