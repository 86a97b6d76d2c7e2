"""`gencore SUBCOMMAND`. Arguments are parsed before anything heavy is imported."""

import sys
from pathlib import Path

from gencore import UserError
from gencore.command import command
from gencore.console import say
from gencore.files import write_text
from gencore.settings import parse_flags
from gencore.tools.commands import Cache, Doctor, Inspect, Report

SUBCOMMANDS = {"inspect": Inspect, "report": Report, "cache": Cache, "doctor": Doctor}


@command
def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print("usage: gencore SUBCOMMAND [--help]\n")
        print("\n".join(f"{name:8} {cls.__doc__}" for name, cls in SUBCOMMANDS.items()))
        return
    if name not in SUBCOMMANDS:
        raise UserError(f"gencore has no subcommand {name}. Choose from {', '.join(SUBCOMMANDS)}.")
    match parse_flags(SUBCOMMANDS[name], f"gencore {name}", arguments):
        case Inspect() as args:
            inspect(args)
        case Report() as args:
            report(args)
        case Cache() as args:
            from gencore.tools.cache import show_or_clear

            show_or_clear(args)
        case Doctor() as args:
            from gencore.tools.doctor import doctor

            doctor(args)


def inspect(args: Inspect) -> None:
    from gencore.tools.inspect_data import inspect_data
    from gencore.tools.inspect_model import inspect_model, is_model

    (inspect_model if is_model(args.data) else inspect_data)(args)


def report(args: Report) -> None:
    from gencore.runs.history import History
    from gencore.runs.logs import table
    from gencore.runs.logs.report import is_report, write_report

    if not args.runs:
        raise UserError("Name one or more run folders, as in: gencore report runs/a runs/b")
    runs = {run.folder: run for run in (History.read(Path(name)) for name in args.runs)}
    out = Path(args.out).expanduser()
    as_text = {".csv": table.as_csv, ".md": table.as_markdown}.get(out.suffix.lower())
    if out.exists() and not (args.overwrite or (table.is_table if as_text else is_report)(out)):
        raise UserError(f"{out} is not a report. Choose another --out, or add --overwrite.")
    if as_text:
        write_text(out, as_text(table.score_table(list(runs.values()))))
    else:
        write_report(list(runs.values()), out)
    say(f"Wrote {out}.")
