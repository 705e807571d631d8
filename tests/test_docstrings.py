"""Shift+Tab is the first manual: every public call explains itself, with an example that runs."""

import dataclasses
import doctest
import inspect
import re
import textwrap

import pytest

import workbench as wb
from tests import helpers
from workbench import course
from workbench.panel.panel import Panel


def public():
    found = {name: getattr(module, name) for module in (wb, course) for name in module.__all__}
    for owner in [*filter(inspect.isclass, found.values()), Panel]:
        for name, member in inspect.getmembers(owner, inspect.isroutine):
            if (
                not name.startswith("_")
                and getattr(member, "__module__", "")
                and "workbench" in member.__module__
            ):
                found[member.__qualname__] = member
    return found


PUBLIC = public()


def section(doc, title):
    found = re.search(rf"^{title}:\n((?:(?:    .*)?\n?)*)", doc, re.MULTILINE)
    return textwrap.dedent(found[1]) if found else ""


@pytest.mark.quick
@pytest.mark.parametrize("name", PUBLIC)
def test_it_explains_each_argument_its_result_and_its_use(name):
    member = PUBLIC[name]
    doc = inspect.getdoc(member)
    # A record, which users get and do not make.
    if member not in (wb.Workbench, wb.Config) and inspect.isclass(member):
        names = (
            [field.name for field in dataclasses.fields(member)]
            if dataclasses.is_dataclass(member)
            else []
        )
        own = [each for each in names if each in inspect.get_annotations(member) and each != "kind"]
        assert [
            each for each in own if not re.search(rf"\b{each}\b", section(doc, "Attributes"))
        ] == []
    else:
        arguments = [each for each in inspect.signature(member).parameters if each != "self"]
        assert [
            each
            for each in arguments
            if not re.search(rf"^\**{each}:", section(doc, "Args"), re.MULTILINE)
        ] == []
        assert section(doc, "Returns").strip()
    assert section(doc, "Example").strip()


@pytest.fixture(scope="module")
def answers():
    return {}


@pytest.fixture
def asked_once(example_folder, answers, monkeypatch):
    """Many examples ask the same of the same model. The first measures, and the rest reuse that."""

    def remembering(ask):
        def remembered(bench, *args, **kwargs):
            key = (ask.__name__, repr(args), repr(kwargs))
            if key in answers:
                bench._session.record(answers[key])
            else:
                answers[key] = ask(bench, *args, **kwargs)
            return answers[key]

        return remembered

    for name in ("capacity", "check", "compare", "diagnose", "placement", "scale", "tune"):
        monkeypatch.setattr(wb.Workbench, name, remembering(getattr(wb.Workbench, name)))


@pytest.mark.long
@pytest.mark.usefixtures("asked_once")
@pytest.mark.filterwarnings("ignore:The model looks untrained")
@pytest.mark.parametrize("name", PUBLIC)
def test_its_example_runs(name, example_folder):
    example = section(inspect.getdoc(PUBLIC[name]), "Example")
    if example.startswith(">>>"):
        test = doctest.DocTestParser().get_doctest(example, {"Config": wb.Config}, name, None, 0)
        assert doctest.DocTestRunner().run(test) == (0, len(test.examples))
        return
    (code,) = re.findall(r"```python\n(.*?)```", example, re.DOTALL)
    saved = wb.load("laptop.json")
    saved.save("runs.json")
    opening = f"{helpers.PRELUDE}{helpers.TRAINING}import workbench as wb\n"
    if re.search(r"\b(bench|first)\b", code):
        opening += "bench = first = wb.Workbench(model, train, validation_data=val)\n"
        opening += "bench._session.record(comparison)\n"
    (program := example_folder / "example.py").write_text(opening + code)
    names = {"__name__": "example", "comparison": saved.results[0]}
    exec(compile(program.read_text(), str(program), "exec"), names)
    for bench in [value for value in names.values() if isinstance(value, wb.Workbench)]:
        with bench:
            assert bench._panel is None or bench._panel.wait(200)
            assert (
                helpers.problems(
                    [result for result in bench.results if result is not saved.results[0]]
                )
                == []
            )
