import re
from pathlib import Path


def test_the_python_page_runs_as_written(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs" / "python.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["run"]["loss_after"] < names["run"]["loss_before"]
    assert Path("my-adapter", "adapter_model.safetensors").is_file()
