import json
import operator
import re

import stepwell as sw
from tests.docs.pages import prose
from tests.docs.reference import FOLDER, reference
from tests.helpers import ROOT
from tests.oracle import ANSWERS


def test_the_reference_is_current():
    files = [FOLDER / "reference.md", *(FOLDER / "api").iterdir()]
    current = {file: file.read_text(encoding="utf-8") for file in files}
    assert current == reference(), "run `python -m tests.docs.reference`"


def test_each_name_of_tf_train_has_a_row_with_its_equivalent_and_its_page():
    text = prose(ROOT / "docs" / "tensorflow" / "tf-train-names.md")
    rows = re.findall(r"^\| (`.*?) \| \S.* \| \[.*\]\(.*\) \|$", text, re.MULTILINE)
    names = json.loads((ANSWERS / "signatures.json").read_text())
    assert sorted(re.findall(r"`(\w+)`", " ".join(rows))) == sorted(names)
    natives = re.findall(r"`sw\.([\w.]+)`", text)
    assert natives
    for path in natives:
        operator.attrgetter(path)(sw)
