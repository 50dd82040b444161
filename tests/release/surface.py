"""Describes the public surface of whichever AudoFormer is imported.

`surface.json` is what release 57e60d4 printed for `python surface.py`. It is never written again.
"""

import dataclasses
import inspect
import json
from unittest import mock

import typer

import audoformer
import audoformer_kernels
from audoformer.cli import main


def parameters(function):
    """As "KIND name" or "KIND name=default"."""
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in inspect.signature(function).parameters.values()
    ]


def signatures():
    found = {}
    for package in (audoformer, audoformer_kernels):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            is_error = isinstance(value, type) and issubclass(value, Exception)
            found[path] = parameters(value) if callable(value) and not is_error else []
            if hasattr(value, "forward"):
                found[f"{path}.forward"] = parameters(value.forward)
    return found


def commands():
    """Each command's flags and arguments. Those that must be given end in "!"."""
    with mock.patch.object(typer.Typer, "__call__", autospec=True) as call:
        main([])
    root = typer.main.get_command(call.call_args.args[0])
    return {
        name: " ".join(word + "!" * p.required for p in command.params for word in p.opts + p.secondary_opts)
        for name, command in {"": root, **root.commands}.items()
    }


def fields(record):
    return list(getattr(record, "_fields", None) or (field.name for field in dataclasses.fields(record)))


if __name__ == "__main__":
    from audoformer import api, settings

    jobs = {
        "train_source": ["source"],
        "adapt": ["adapt"],
        "run": ["source", "adapt"],
        "demo": ["source", "adapt"],
        "evaluate": ["predict"],
        "predict": ["predict"],
        "load": ["open"],
        "export": ["open"],
    }
    rules = {name: setting.metadata for name, setting in settings.SETTINGS.items()}
    records = (api.Summary, api.RunSummary, api.Prediction, api.Scores)
    surface = {
        "signatures": signatures(),
        "commands": commands(),
        "keywords": {function: " ".join(settings.names_for(*own)) for function, own in jobs.items()},
        "choices": {name: " ".join(rule["choices"]) for name, rule in rules.items() if "choices" in rule},
        "fields": {record.__name__: " ".join(fields(record)) for record in records},
    }
    print(json.dumps(surface, indent=1))
