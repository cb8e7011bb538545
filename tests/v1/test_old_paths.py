"""A pickle names a class or a function by the module that defined it when the pickle was made."""

import json
from pathlib import Path

from tests.helpers import run_python

RELEASED = Path(__file__).with_name("released_paths.json")


def test_every_released_path_gives_the_same_object():
    assert len(json.loads(RELEASED.read_text())) > 40
    code = f"""
import json, pickle
wrong = []
for module, names in json.load(open({str(RELEASED)!r})).items():
    for name in names.split():
        found = pickle.loads(f"c{{module}}\\n{{name}}\\n.".encode())
        wrong += [name] * (found.__name__ != name)
print(wrong)
"""
    assert run_python(code) == "[]"
