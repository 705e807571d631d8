import nbformat
import pytest

import workbench as wb
from tests import helpers
from tests.panel import lab
from tests.teaching.running import LESSONS, execute, printed, tagged


def each_lesson(lessons):
    return pytest.mark.parametrize("lesson", lessons, ids=lambda path: path.stem)


@each_lesson(LESSONS)
@pytest.mark.quick
def test_it_has_the_form_of_a_lesson_and_no_outputs(lesson):
    notebook = nbformat.read(lesson, as_version=4)
    nbformat.validate(notebook)
    text = "\n".join(cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    assert text.startswith(f"# {int(lesson.stem[:2])}. ")
    assert ("**Predict" in text, "## On a GPU" in text) == (True, True)
    assert "$" not in text  # a page has no MathJax without a network
    assert notebook.cells[-3:] == [
        tagged(notebook, tag) for tag in ("exercise", "check", "solution")
    ]
    assert notebook.cells[-1].source.startswith("<details>")
    assert not [
        cell for cell in notebook.cells if cell.get("outputs") or cell.get("execution_count")
    ]


@pytest.mark.timeout(900)
@each_lesson(helpers.long_except(LESSONS, "03-pipelines"))
def test_it_runs_its_solution_alone_passes_and_its_page_needs_no_network(lesson, tmp_path, browser):
    notebook = execute(lesson, tmp_path)
    assert "Not yet." in printed(tagged(notebook, "check"))
    assert "Solved." in printed(notebook.cells[-1]), printed(notebook.cells[-1])

    results = wb.load(tmp_path / f"{lesson.stem}.json").results
    assert helpers.problems(results) == []
    # The faults are planted, so here the text can count on the answers.
    faults = [result.findings[0].kind for result in results if result.kind == "debug"]
    planted = [
        "nan_input",
        "nan_gradient",
        "graph_error",
        "output_mismatch",
        "split_skew",
        "memory_leak",
    ]
    assert faults == planted * ("debugging" in lesson.stem)

    nbformat.write(notebook, executed := tmp_path / lesson.name)
    page = browser.new_page()
    lab.open_offline(page, lab.export_with_nbconvert(executed))
    assert set(lab.plots_in(page)) == {True}
    solution = page.locator(".jp-MarkdownCell details pre")
    assert not solution.is_visible()
    page.get_by_text("Show the solution").click()
    assert solution.is_visible()
    page.close()
