"""The public names: how they load, what pickles call them, and that every result has one."""

import importlib
import inspect
import io
import json
import pickle
import subprocess
import sys
import typing

import pytest
import torch

import pydist
from pydist import _old_paths, _stable_names
from tests.compatibility import samples
from tests.models import REFERENCE

PUBLIC = {
    name: (module.__name__, getattr(module, name))
    for module in (pydist, pydist.nn)
    for name in module.__all__
    if name != "nn"
}


def output_of(script, *arguments):
    """What a script prints in a process that has not imported pydist yet."""
    command = [sys.executable, "-c", script, *map(str, arguments)]
    return subprocess.run(command, check=True, capture_output=True).stdout


def pydist_modules_in(data):
    """The modules of pydist that a pickle names."""
    modules = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            modules.add(module)
            return super().find_class(module, name)

    Recorder(io.BytesIO(data)).load()
    return {module for module in modules if module.partition(".")[0] == "pydist"}


def test_importing_pydist_and_its_plugins_loads_no_library():
    plugins = ", ".join(f"pydist.integrations.{name}.plugin" for name in ("sglang", "verl", "vllm"))
    loaded = output_of(f"import sys, pydist, {plugins}; print(*sys.modules)").decode().split()
    assert {"numpy", "pydantic", "torch", "pydist._native", "pydist.core"}.isdisjoint(loaded)


def test_every_kind_of_layout_opens_without_a_public_name_being_used():
    script = """
import json, sys
from pydist.core.layouts.layout import Layout
for stored in json.load(open(sys.argv[1])).values():
    print(json.loads(Layout.from_json(stored["json"]).to_json())["kind"])
"""
    kinds = output_of(script, REFERENCE / "releases" / "0.3.0" / "layouts.json").decode().split()
    assert set(kinds) == {json.loads(each.to_json())["kind"] for each in samples.layouts().values()}


def test_a_misspelt_name_is_an_error():
    with pytest.raises(AttributeError, match="module 'pydist' has no attribute 'Reshard'"):
        _ = pydist.Reshard
    assert dir(pydist) == sorted(pydist.__all__)


def test_public_names_say_where_users_import_them_from():
    for name, (module, value) in PUBLIC.items():
        assert (value.__module__, value.__qualname__) == (module, name)


def more_values():
    """Public values that can be pickled, and that the recorded samples lack."""
    layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (2, 3)}))
    resumed = pydist.loader(range(7), shuffle=True)
    resumed.load_state_dict(resumed.state_dict() | {"taken": 3})
    converted = (REFERENCE / "layouts" / "2" / "torch-converted.json").read_text()
    return [
        pydist.allocate(layout, 0),
        pydist.IntervalTable([(0, 2)]),
        pydist.Resharder(pydist.plan_reshard(layout, layout)),
        pydist.PublishReport(version=1, nbytes=2, is_anchor=True, seconds=0.5),
        pydist.EngineStatus("serving", 3),
        pydist.Layout.from_json(converted),
        resumed,
    ]


@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_new_pickle_names_no_module_but_pydist(protocol):
    for value in (*samples.values().values(), *more_values()):
        assert pydist_modules_in(pickle.dumps(value, protocol)) == {"pydist"}, value


def test_that_holds_for_a_result_whose_class_was_never_asked_for():
    script = """
import pickle, sys, pydist
layout = pydist.TorchLayout(model=pydist.ModelSpec.from_shapes({"w": (2, 3)}))
coded = layout.quantized(pydist.BlockFp8(only="w"))
sys.stdout.buffer.write(pickle.dumps([coded, pydist.plan_reshard(layout, layout).summary()]))
"""
    assert pydist_modules_in(output_of(script)) == {"pydist"}


def test_every_name_that_a_pickle_may_hold_is_found():
    for name in _stable_names.INNER:
        assert getattr(pydist, name).__qualname__ == name
    for module, names in _old_paths.PICKLED.items():
        for name in names:
            assert callable(getattr(importlib.import_module(f"pydist.{module}"), name))


@pytest.mark.parametrize("release", ["this one", "0.3.0"])
def test_torch_loads_flat_params_without_running_code(release, monkeypatch):
    model = pydist.ModelSpec.from_shapes({"w": (2, 3)})
    params = pydist.allocate(pydist.TorchLayout(model=model), 0)
    params["w"].fill_(7)
    file = io.BytesIO()
    with monkeypatch.context() as patch:
        if release == "0.3.0":
            restore = pydist._restore_flat_params
            patch.setattr(restore, "__module__", "pydist.tensors.buffers.params")
            patch.setattr(restore, "__qualname__", "_restored")
            patch.setattr(_stable_names, "apply_to_loaded", lambda: None)
        torch.save(params, file)
    file.seek(0)
    assert torch.load(file, weights_only=True)["w"].equal(params["w"])


def own_classes_in(annotation):
    """The classes of pydist that a type is made of."""
    kind = typing.get_origin(annotation) or annotation
    if inspect.isclass(kind) and kind.__module__.partition(".")[0] == "pydist":
        yield kind
    for argument in typing.get_args(annotation):
        yield from own_classes_in(argument)


def return_type(function):
    return typing.get_type_hints(function).get("return")


def result_types(name, value):
    """The type of all that a user can get from a public function or class, with its path."""
    if not inspect.isclass(value):
        yield name, return_type(value)
        return
    for base in value.__mro__:
        if base.__module__.partition(".")[0] != "pydist":
            continue
        for field, annotation in inspect.get_annotations(base, eval_str=True).items():
            if not field.startswith("_"):
                yield f"{name}.{field}", annotation
        for member, method in vars(base).items():
            if member.startswith("_") and member not in ("__enter__", "__getitem__", "__iter__"):
                continue
            # A property, a cached property, and a class or static method each wrap a function.
            for wrapped in ("fget", "func", "__func__"):
                method = getattr(method, wrapped, method)
            if inspect.isfunction(method):
                yield f"{name}.{member}", return_type(method)


def test_whatever_a_public_call_returns_has_a_public_name():
    public = {value for _, value in PUBLIC.values()}
    results = dict(
        pair for name, (_, value) in PUBLIC.items() for pair in result_types(name, value)
    )
    assert list(own_classes_in(results["Resharder.start"])) == [pydist.Work, pydist.ReshardReport]
    del results["ModelSpec.structure"]  # Its docstring says that its contents are private.
    unnamed = [
        (path, kind.__name__)
        for path, annotation in results.items()
        for kind in own_classes_in(annotation)
        if kind not in public
    ]
    assert unnamed == []
