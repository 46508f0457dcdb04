"""Opening a model by its name on the hub, which is a stand-in here."""

from pathlib import Path

import pytest

import train
from nanorudder.models import hub

huggingface_hub = pytest.importorskip("huggingface_hub")
FILES = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]


@pytest.mark.parametrize("lost", [None, *FILES])
def test_the_hub_is_asked_only_for_a_model_that_the_cache_does_not_hold_whole(monkeypatch, lost):
    model = Path("cache/models--some--model").resolve()
    snapshot, asked = model / "snapshots" / ("a" * 40), []
    snapshot.mkdir(parents=True)
    (model / "refs").mkdir()
    (model / "refs" / "main").write_text(snapshot.name)
    for name in {*FILES} - {lost}:
        (snapshot / name).touch()

    def download(name, real=huggingface_hub.snapshot_download, **options):
        if options.get("local_files_only"):
            return real(name, cache_dir=model.parent, **options)
        asked.append(name)
        for file in FILES:
            (snapshot / file).touch()
        return snapshot

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert hub.locate("some/model") == snapshot
    assert asked == ([] if lost is None else ["some/model"])


@pytest.mark.parametrize(
    ("error", "cause"),
    [
        (RuntimeError("peer closed\nthe connection"), "peer closed"),
        (TimeoutError(), "TimeoutError"),
    ],
)
def test_a_download_that_is_cut_off_gets_one_line(monkeypatch, refusal, error, cause):
    def download(name, local_files_only=False, **options):
        raise FileNotFoundError if local_files_only else error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    assert f"'some/model' did not finish ({cause})" in refusal(train, "--model", "some/model")
