"""Runs frozen programs in the current folder: python run_program.py FILE...

NAME.py.txt is Python that may await. NAME.sh.txt has one command a line. They share a process, since starting
one costs more than most of them do.
"""

import ast
import asyncio
import contextlib
import inspect
import runpy
import shlex
import sys
from pathlib import Path


def run_command(line):
    command, _, target = line.partition(" > ")
    sys.argv = shlex.split(command)
    with contextlib.ExitStack() as stack:
        if target:
            stack.enter_context(contextlib.redirect_stdout(stack.enter_context(open(target, "w", encoding="utf-8"))))
        try:
            if sys.argv[:2] == ["python", "-c"]:
                exec(sys.argv[2], {})
            else:
                runpy.run_module("clflow", run_name="__main__")
        except SystemExit as stopped:
            assert not stopped.code, f"{line} ended with {stopped.code}"


def run(path):
    text = path.read_text(encoding="utf-8")
    if path.name.endswith(".sh.txt"):
        for line in text.splitlines():
            run_command(line)
    elif inspect.iscoroutine(outcome := eval(compile(text, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), {})):
        asyncio.run(outcome)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        run(Path(name))
