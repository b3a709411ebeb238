import json

from deploy.generate.files import generated
from tests.support.deploy import DEPLOY


def test_no_generated_file_is_stale():
    stale = [path.name for path, text in generated().items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def test_each_panel_has_a_description_a_unit_and_a_place_of_its_own():
    for name in ("experiment", "service"):
        taken = []
        for panel in json.loads((DEPLOY / f"grafana/dashboards/{name}.json").read_text())["panels"]:
            assert panel["description"]
            assert panel["fieldConfig"]["defaults"]["unit"]
            assert panel["datasource"]["uid"] == "${datasource}"
            x, y, w, h = map(panel["gridPos"].get, "xywh")
            assert x + w <= 24
            taken += [(column, row) for column in range(x, x + w) for row in range(y, y + h)]
        assert len(set(taken)) == len(taken)
