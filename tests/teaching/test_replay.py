import pytest

import workbench as wb
from tests import helpers


def test_nothing_is_hidden_on_request_and_bad_arguments():
    path = helpers.ROOT / "tests" / "results" / "version-1-answers.json"
    panel = wb.replay(path, hidden=False)
    assert helpers.static_html(panel).count('class="wb wb-answer') == len(wb.load(path).results)
    with pytest.raises(TypeError, match="True or False"):
        wb.replay(path, hidden="no")
