"""Describes public names as plain data, and says where a description no longer serves an older one's users."""

import enum
import inspect
import runpy
import typing
from unittest import mock

import pydantic_core
import typer


def plain(value):
    return pydantic_core.to_jsonable_python(value, fallback=repr)


def holds(new, old):
    """Whether `new` is `old`, but for keys added at any depth."""
    if isinstance(old, dict):
        return isinstance(new, dict) and all(key in new and holds(new[key], old[key]) for key in old)
    if isinstance(old, list):
        return isinstance(new, list) and len(new) == len(old) and all(map(holds, new, old))
    return new == old


def choices(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    if isinstance(annotation, enum.EnumType):
        return [member.value for member in annotation]
    return [choice for part in typing.get_args(annotation) for choice in choices(part)]


def _entry(required, default, annotation=None, **more):
    """One argument, field or flag. It has a "default" only if it may be left out."""
    allowed = choices(annotation)
    return more | ({} if required else {"default": plain(default)}) | ({"choices": allowed} if allowed else {})


def arguments(function):
    """Those that may be given by name."""
    named = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    kinds = inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY
    return {each.name: _entry(each.default is each.empty, each.default) for each in named if each.kind in kinds}


def fields(model):
    found = {}
    for name, field in model.model_fields.items():
        default = None if field.is_required() else field.get_default(call_default_factory=True)
        found[name] = _entry(field.is_required(), default, field.annotation)
    return found


def commands():
    """Each command's arguments and flags. The application is caught as it starts, so it may live in any module."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as started:
        try:
            runpy.run_module("clflow", run_name="__main__")
        except SystemExit as stopped:
            assert not stopped.code
    group = typer.main.get_command(started.call_args.args[0])
    return {"clflow": _flags(group)} | {f"clflow {name}": _flags(each) for name, each in group.commands.items()}


def _flags(command):
    hints, found = typing.get_type_hints(inspect.unwrap(command.callback)), {}
    positional = [each for each in command.params if each.param_type_name == "argument"]
    for each in command.params:
        entry = _entry(each.required, None if each.required else each.default, hints.get(each.name))
        entry |= {"repeats": True} if each.multiple or each.nargs == -1 else {}
        if each in positional:
            found[f"argument {positional.index(each)}"] = entry
        else:
            found |= {flag: entry | {"switch": bool(each.is_flag)} for flag in each.opts}
            found |= {flag: entry | {"negates": True} for flag in each.secondary_opts}
    return found


def breaks(old, new):
    """What a caller of `old` would trip over in `new`. Both come from `arguments`, `fields` or `commands`."""
    found = []
    for name, was in old.items():
        if name not in new:
            found.append(f"{name} is gone")
            continue
        for key, value in was.items():
            now = new[name].get(key, "nothing")
            # With no list of choices, any value is let in.
            kept = set(value) <= set(new[name].get(key, value)) if key == "choices" else holds(now, value)
            if not kept:
                found.append(f"{name}: {key} was {value!r}, and is {now!r}")
    return found
