import copy
import csv
import os
import shutil
import signal
import subprocess
import sys
import uuid
from pathlib import Path

import pytest
import torch
from conftest import ROOT, TOY, same_weights, toy, trained
from second_device import DEVICE, SecondDevice

import console
import corpus as corpora
import disk
import launch
import nce_train
import runs
import train
from console import InputError
from nanorudder import open_run
from nanorudder.models.loading import load_run
from nanorudder.training import command, frozen
from nanorudder.training.first_use import make_run
from nanorudder.training.scratch import FullTraining
from report import bigram_perplexity
from wm import Config, Encoder, Predictor, WorldModel


def test_the_predictor_beats_copying_on_held_out_text(run):
    assert run.report["prediction_cosine"] > run.report["copy_cosine"] + 0.1


def test_the_model_learns_and_its_states_do_not_collapse(run):
    assert run.report["perplexity"] < run.model.config.vocab / 10
    assert run.report["effective_rank"] > run.model.config.width / 3
    assert 0.3 < run.report["state_variance"] < 3


def test_ten_steps_and_ten_more_equal_twenty(corpus):
    whole = toy(corpus, "--sigreg-z", "--steps", 20, "--out", "whole")
    half = toy(corpus, "--sigreg-z", "--steps", 10, "--out", "parts")
    assert not same_weights(whole.model, half.model)
    assert same_weights(whole.model, trained("--resume", "--steps", 20, "--out", "parts").model)


def test_sigreg_makes_z_more_gaussian_under_the_same_map(corpus):
    plain, spread = (toy(corpus, "--batch", 32, "--steps", 80, *f) for f in ([], ["--sigreg-z"]))
    assert torch.equal(plain.model.state.weight, spread.model.state.weight)
    assert spread.report["sigreg"] < 0.8 * plain.report["sigreg"]


def test_imagined_states_predict_the_text_better_than_a_bigram_table(run):
    report = run.report
    assert report["perplexity"] < report["imagined_perplexity"] < report["bigram_perplexity"]


def test_the_bigram_table_is_sure_of_a_cycle_and_not_of_noise():
    cycle, noise = torch.arange(4000) % 8, torch.randint(8, (4000,))
    assert bigram_perplexity(cycle, cycle[:64].view(4, 16), 8) == pytest.approx(1, abs=0.01)
    assert bigram_perplexity(noise[:3000], noise[3000:].view(-1, 20), 8) == pytest.approx(
        8, abs=0.3
    )


def test_a_finished_run_is_never_overwritten(corpus):
    first, second = toy(corpus, "--steps", 1), toy(corpus, "--steps", 2)
    assert first.folder != second.folder
    assert open_run().identity == second.identity
    with pytest.raises(InputError, match="holds a run"):
        toy(corpus, "--out", first.folder)


def test_with_no_run_the_default_one_is_trained_first(corpus, monkeypatch, capsys):
    parse = command.parse
    small = [*TOY, "--data", str(corpus), "--steps", "2"]
    monkeypatch.setattr(command, "parse", lambda argv: parse(argv + small))
    assert open_run().folder == Path("out/wm1-sz1")
    assert "training the default one first" in capsys.readouterr().err


def test_a_loss_that_is_not_finite_keeps_the_last_good_checkpoint(corpus, monkeypatch):
    good = toy(corpus, "--steps", 2)
    loss = train.Training.joint_loss
    monkeypatch.setattr(train.Training, "joint_loss", lambda *a: {"kl": loss(*a)["kl"] * torch.nan})
    with pytest.raises(InputError, match="not finite at step 3"):
        make_run(["--resume", "--steps", "4"])
    assert same_weights(good.model, load_run(good.folder).model)


def test_an_interrupted_save_leaves_the_old_file(corpus, monkeypatch):
    good = toy(corpus, "--steps", 1)

    def interrupted(contents, file):
        file.write(b"half")
        raise KeyboardInterrupt

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        runs.save_run(good)
    assert same_weights(good.model, load_run(good.folder).model)
    assert not list(Path("out").rglob("*.partial"))


@pytest.mark.parametrize("kind", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupted_run_is_usable_and_resumes_to_the_same_end(
    corpus, monkeypatch, capsys, request, kind
):
    before = signal.signal(kind, signal.default_int_handler)  # under nohup, SIGHUP is ignored
    request.addfinalizer(lambda: signal.signal(kind, before))
    whole, loss_at = toy(corpus, "--steps", 8, "--out", "whole"), train.Training.loss_at

    def interrupted(training, step):
        if step == 3:
            signal.raise_signal(kind)
        return loss_at(training, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(train.Training, "loss_at", interrupted)
        toy(corpus, "--steps", 8, "--out", "cut short")
    load_run("cut short")
    said = capsys.readouterr().err
    assert "stopped at step 3 of 8" in said and "tokens/s" in said
    assert "--resume --out 'cut short'" in said
    assert same_weights(whole.model, trained("--resume").model)


def test_a_corpus_is_tokenised_once_and_again_when_it_changes(corpus, monkeypatch):
    learned, learn = [], corpora.learn_merges
    monkeypatch.setattr(corpora, "learn_merges", lambda *a: learned.append(1) or learn(*a))
    first = toy(corpus, "--steps", 1)
    toy(corpus, "--steps", 1)
    assert len(learned) == 1
    corpus.write_bytes(b"\xef\xbb\xbf" + corpus.read_bytes().replace(b"\n", b"\r\n"))
    trained("--resume", "--steps", 2, "--out", first.folder)  # the same text, saved on Windows
    corpus.write_bytes(corpus.read_bytes() + b" And more.")
    with pytest.raises(InputError, match="has changed"):
        trained("--resume", "--steps", 3)


def test_input_past_a_size_limit_is_refused(corpus, monkeypatch, refusal):
    monkeypatch.setattr(corpora, "CORPUS_LIMIT", 5000)
    assert "6,000 bytes; the limit is 5,000" in refusal(train, "--data", corpus)
    with pytest.raises(InputError, match=r"football\.jsonl has .* the limit is"):
        monkeypatch.setattr(disk, "SENTENCES_LIMIT", 5000)
        disk.read_examples(str(ROOT / "data" / "sample" / "football.jsonl"))


def test_a_damaged_or_newer_checkpoint_is_refused(run):
    path = Path(shutil.copy(run.folder / "run.pt", "run.pt"))
    torch.save(torch.load(path, weights_only=True) | {"format": disk.FORMAT + 1}, path)
    with pytest.raises(InputError, match="newer"):
        load_run(".")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(InputError, match=r"run\.pt is damaged"):
        load_run(".")


def test_bad_input_gets_one_line(refusal):
    Path("short.txt").write_text("Too short.")
    assert "short.txt is too small" in refusal(train, "--data", "short.txt")
    assert "absent.txt" in refusal(train, "--data", "absent.txt")
    assert "--wm" in refusal(train, "--wm", "nan")
    assert "--device" in refusal(train, "--device", "abacus")
    assert "--resume" in refusal(train, "--resume")
    assert "too large for memory" in refusal(train, "--width", 8192, "--layers", 256)


@pytest.mark.parametrize("start", [train.train_plain, make_run])
def test_trainings_started_together_take_different_folders(corpus, start):
    flags = [*TOY, "--data", str(corpus), "--steps", "1"]
    with launch.claimed(train.flags().parse_args([]), "wm1") as first:
        start(flags)
        with pytest.raises(InputError, match="another training"):
            start([*flags, "--out", str(first)])
    assert first.name == "wm1" and not first.exists() and Path("out/wm1-2/run.pt").exists()


def test_an_output_that_cannot_be_written_is_refused_before_the_work(corpus, refusal, monkeypatch):
    monkeypatch.setattr(train.Training, "__init__", None)
    monkeypatch.setattr("nanorudder.cli.common.open_run", None)
    assert "cannot write" in refusal(train, "--data", corpus, "--out", corpus / "run")
    assert "cannot write" in refusal(nce_train, "--data", corpus, "--out", corpus / "energy.pt")


def test_a_killed_trainings_partial_file_is_removed_and_no_other(corpus):
    folder = toy(corpus, "--steps", 1).folder
    partial, download = folder / f"{uuid.uuid4().hex}.partial", folder / "download.partial"
    partial.write_text("half")
    download.write_text("the user's own")
    trained("--resume", "--steps", 2)
    assert not partial.exists() and download.exists()


def test_each_setting_that_is_not_used_is_named(corpus, capsys):
    toy(corpus, "--steps", 1, "--lr", 0.01, "--states", 99)
    assert "not used without --model: --states" in capsys.readouterr().err
    trained("--resume", "--steps", 2, "--lr", 0.02, "--memory", "--width", 32)
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert (
        len(warnings) == 2 and "--lr; the run has 0.01" in warnings[0] and "--memory" in warnings[1]
    )


def test_a_bare_resume_takes_the_run_and_not_its_backup(corpus):
    folder = toy(corpus, "--steps", 1).folder
    shutil.copytree(folder, "out/backup", copy_function=shutil.copy)
    assert trained("--resume", "--steps", 2).folder == folder
    Path("out/latest").unlink()
    with pytest.raises(InputError, match="several runs"):
        trained("--resume")


def test_a_link_is_read_by_its_own_suffix():
    shutil.copy(disk.DATA / "sample/music.jsonl", "3fa9c1")  # as in the hub's cache
    Path("link.jsonl").symlink_to("3fa9c1")
    expected = toy(disk.DATA / "sample/music.jsonl", "--steps", 1)
    assert same_weights(expected.model, toy("link.jsonl", "--steps", 1).model)


def test_a_run_inside_its_corpus_folder_is_no_part_of_the_corpus(corpus, monkeypatch):
    toy(".", "--steps", 1)
    trained("--resume", "--steps", 2)
    assert len(list(Path("out/corpora").iterdir())) == 1
    monkeypatch.setitem(disk.READERS, ".csv", disk.not_here)  # as it is without the package
    train.train_plain(["--resume", "--steps", "3"])


def test_a_failed_start_removes_only_a_folder_that_it_made(refusal):
    Path("mine").mkdir()
    for folder in ("mine", "new"):
        assert "found no text" in refusal(train, "--data", "nothing", "--out", folder)
    assert Path("mine").exists() and not Path("new").exists()


def test_a_corpus_that_has_moved_can_be_resumed(corpus):
    whole = toy(corpus, "--steps", 4)
    toy(corpus, "--steps", 2)
    moved = corpus.rename("moved.md")
    with pytest.raises(InputError, match="--data"):
        trained("--resume", "--steps", 3)
    trained("--resume", "--steps", 3, "--data", moved)
    assert same_weights(whole.model, trained("--resume", "--steps", 4).model)


@pytest.mark.parametrize("wm", [0, 1])
def test_the_report_says_what_to_expect_and_imagines_only_with_a_predictor(corpus, call, wm):
    out = call(train, *TOY, "--data", corpus, "--steps", 2, "--wm", wm)
    assert "lower is better" in out and ("imagined" in out) == bool(wm)


def test_the_log_has_each_step_once_after_a_resume_and_the_curves_are_drawn(corpus, call, capsys):
    call(train, *TOY, "--data", corpus, "--sigreg-z", "--steps", 12, "--out", "whole")
    toy(corpus, "--sigreg-z", "--steps", 10, "--out", "cut")
    assert "step 10 of 10: loss" in capsys.readouterr().err
    with Path("cut/log.csv").open("a") as log:
        log.write("11,9,9\n")  # as if it had been killed after its last checkpoint
    trained("--resume", "--steps", 12, "--out", "cut")
    assert Path("cut/log.csv").read_text() == Path("whole/log.csv").read_text()
    rows = list(csv.DictReader(Path("cut/log.csv").read_text().splitlines()))
    assert [row["step"] for row in rows if row["perplexity"]] == ["10", "12"] and len(rows) == 12
    parts = sum(float(rows[0][name]) for name in ("cross_entropy", "error", "kl", "sigreg"))
    assert float(rows[0]["loss"]) == pytest.approx(parts, rel=1e-3)
    assert Path("whole/curves.png").read_bytes().startswith(b"\x89PNG")


def test_a_failed_write_names_its_path(corpus, refusal, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full)
    assert "cannot write out/corpora" in refusal(train, *TOY, "--data", corpus)


def logged(folder):
    return list(csv.DictReader((Path(folder) / "log.csv").read_text().splitlines()))


@pytest.fixture
def overfitting(corpus, monkeypatch):
    """Flags with which a model soon learns a short text by heart."""
    monkeypatch.setattr(train, "SAVE_EVERY", 20)
    corpus.write_bytes(corpus.read_bytes()[:1200])
    return [*TOY, "--data", corpus, "--batch", 16, "--dropout", 0, "--lr", 0.05]


def test_a_run_writes_with_its_best_weights_and_says_so(overfitting, call):
    out = call(train, *overfitting, "--steps", 100, "--out", "long")
    curve = {int(r["step"]): float(r["perplexity"]) for r in logged("long") if r["perplexity"]}
    best = min(curve, key=curve.get)
    assert curve[100] > 1.2 * curve[best] and f"best weights, of step {best};" in out
    assert out.splitlines()[-1].startswith("next: get more text")
    stopped_in_time = trained(*overfitting, "--steps", best)
    assert same_weights(load_run("long").model, stopped_in_time.model)
    assert load_run("long").report == stopped_in_time.report


def test_a_run_past_its_best_resumes_from_its_last_step_and_keeps_its_heads(overfitting):
    trained(*overfitting, "--steps", 100, "--out", "whole")
    before = trained(*overfitting, "--steps", 80, "--out", "cut")
    after = trained("--resume", "--steps", 100)
    assert before.report["step"] < 80 and after.identity == before.identity
    whole, cut = (torch.load(f"{name}/run.pt")["training"] for name in ("whole", "cut"))
    torch.testing.assert_close(whole["weights"], cut["weights"], rtol=0, atol=0)


def test_another_corpus_is_called_that(corpus, refusal):
    toy(corpus, "--steps", 1)
    Path("other.txt").write_bytes(corpus.read_bytes()[:3000])
    assert "other.txt is another corpus than" in refusal(train, "--resume", "--data", "other.txt")


@pytest.mark.parametrize("name", ["log.csv", "curves.png"])
def test_a_training_never_overwrites_a_file_of_the_users(corpus, refusal, name):
    own = Path("out/wm1", name)
    own.parent.mkdir(parents=True)
    own.write_text("mine")
    assert name in refusal(train, *TOY, "--data", corpus, "--out", own.parent)
    assert toy(corpus, "--steps", 1).folder.name == "wm1-2" and own.read_text() == "mine"


def test_a_log_that_a_spreadsheet_saved_again_or_holds_open_stops_nothing(
    corpus, call, monkeypatch
):
    log = toy(corpus, "--steps", 2).folder / "log.csv"
    log.write_text(log.read_text().replace(",", ";").replace(".", ","), encoding="utf-16")
    replace = Path.replace

    def held_open(source, target):
        if target.suffix in (".csv", ".png"):
            raise PermissionError(13, "Access is denied")
        return replace(source, target)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", held_open)
        assert "next:" in call(train, "--resume", "--steps", 3)
    call(train, "--resume", "--steps", 4)
    assert [row["step"] for row in logged(log.parent)] == ["1", "2", "3", "4"]


def test_dropout_reaches_the_model_and_is_kept_by_a_resume(corpus):
    usual, none = toy(corpus, "--steps", 2), toy(corpus, "--steps", 2, "--dropout", 0)
    assert not same_weights(usual.model, none.model)
    assert trained("--resume", "--steps", 3).model.config.dropout == 0


def test_sigregs_weight_does_not_grow_with_the_batch_or_the_context(corpus):
    small = toy(corpus, "--sigreg-z", "--steps", 1, "--batch", 32, "--context", 32)
    large = toy(corpus, "--sigreg-z", "--steps", 1, "--batch", 128, "--context", 64)
    first, second = (float(logged(run.folder)[0]["sigreg"]) for run in (small, large))
    assert 0.3 * first < second < 1.2 * first


def test_muon_moves_matrices_of_one_shape_together_as_it_would_move_each_alone():
    torch.manual_seed(0)
    shapes = [(8, 4), (4, 8), (8, 4), (4, 8)]
    together = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    alone = copy.deepcopy(together)
    optimizers = [train.Muon(group, 0.1, 0.1) for group in (together, *([m] for m in alone))]
    for _ in range(2):
        for scale, (a, b) in enumerate(zip(together, alone, strict=True), 1):
            a.grad = b.grad = scale * torch.randn_like(a)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(together, alone, atol=1e-4, rtol=0)
    singular = torch.linalg.svdvals(train.orthogonalise(torch.randn(3, 32, 8)))
    assert singular.min() > 0.6 and singular.max() < 1.3


def test_steps_use_tf32_and_leave_the_callers_setting_alone(corpus, monkeypatch):
    seen, update = [], train.Training.update
    matmul = torch.backends.cuda.matmul
    monkeypatch.setattr(
        train.Training, "update", lambda t: seen.append(matmul.allow_tf32) or update(t)
    )
    toy(corpus, "--steps", 1)
    assert seen == [True] and not matmul.allow_tf32


@pytest.fixture
def second():
    with SecondDevice() as second:
        yield second


def test_training_waits_for_the_device_only_when_it_prints_or_saves(corpus, second, monkeypatch):
    monkeypatch.setattr(train, "PRINT_EVERY", 3)
    monkeypatch.setattr(train.Training, "checkpoint", lambda training: None)
    flags = [*TOY, "--sigreg-z", "--data", str(corpus), "--device", str(DEVICE), "--steps", "6"]
    training = FullTraining(command.parse(flags)[0], Path("run"))
    training.take_step()  # which moves the rotary frequencies over, once
    second.waits.clear()
    second.copies.clear()
    training.run()
    assert len(second.waits) == 2 and len(second.copies) == 5  # two lines, and five batches
    assert training.optimizers[1].defaults["fused"]


def test_a_longer_fit_on_a_frozen_encoder_waits_no_more_often(second):
    def waits(steps):
        model = WorldModel(Encoder(Config(50, 32, 1, 1, 1, 32, 32, 8))).to(DEVICE)
        tokens, h = torch.randint(50, (20, 8)).to(DEVICE), torch.randn(20, 8, 32).to(DEVICE)
        second.waits.clear()
        frozen.fit_world_model(model.requires_grad_(False), tokens, h, 0, steps)
        return len(second.waits)

    assert waits(4) == waits(1) > 0


def test_open_run_chooses_the_device_as_the_scripts_do(corpus, monkeypatch):
    toy(corpus, "--steps", 1)
    monkeypatch.setattr("console.best_device", lambda: str(DEVICE))
    with SecondDevice():
        assert open_run().device == DEVICE and open_run(device="cpu").device.type == "cpu"


@pytest.mark.parametrize("alone", [False, True])
@pytest.mark.slow
def test_a_copy_runs_its_own_code_and_keeps_and_logs_a_new_flag_and_loss_term(corpus, alone):
    source = (ROOT / "train.py").read_text()
    edits = {
        "    return parser\n": '    add("--decay", type=Path, help="a file with the weight")\n',
        "        return losses\n": '        losses["decay"] = h.new_tensor('
        "float(self.args.decay.read_text()))\n",
        "    main()\n": f"    sys.modules |= {dict.fromkeys(['nanorudder'] * alone)}\n",
    }
    for line, before_it in edits.items():
        assert source.count(line) == 1
        source = source.replace(line, before_it + line)
    Path("my_train.py").write_text(source)
    Path("weight").write_text("0.25")
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    for flags in (
        [*TOY, "--data", corpus, "--decay", "weight", "--steps=1"],
        ["--resume", "--steps=2"],
    ):
        subprocess.run([sys.executable, "my_train.py", *flags], env=env, check=True)
    assert [row["decay"] for row in logged("out/wm1")] == ["0.25", "0.25"]
    assert Path("out/corpora").exists() != alone  # which the package adds
    with pytest.raises(InputError, match="has --decay, which this script lacks"):
        trained("--resume", "--steps", 3)


def test_a_run_that_does_not_fit_an_edited_model_gets_one_line(corpus, refusal, monkeypatch):
    folder = toy(corpus, "--steps", 1).folder
    monkeypatch.setattr("wm.Predictor", lambda width, hidden: Predictor(width, hidden=7))
    assert "differs in predictor.down.weight" in refusal(train, "--resume", "--steps", 2)
    with pytest.raises(InputError, match="does not fit the model"):
        load_run(folder)


def test_the_scripts_alone_resume_a_run_of_the_packages_to_the_same_end(corpus):
    whole = toy(corpus, "--preset", "wm1-sz1", "--steps", 4)
    cut = toy(corpus, "--preset", "wm1-sz1", "--steps", 2)
    train.train_plain(["--resume", "--steps", "4"])
    assert same_weights(whole.model, load_run(cut.folder).model)
    toy(corpus, "--detach", "--steps", 1)
    with pytest.raises(InputError, match="--detach"):
        train.train_plain(["--resume", "--steps", "2"])


def test_each_term_of_the_loss_sends_its_gradient_where_the_docstring_says(corpus, monkeypatch):
    args = train.flags().parse_args([*TOY, "--sigreg-z", "--data", str(corpus), "--device", "cpu"])
    training = train.Training(args, Path("run"))
    model, h = training.model, torch.randn(8, 6, 32, requires_grad=True)
    torch.nn.init.normal_(model.predictor.direct.weight)  # or it would ignore the actions

    def gradients(name):
        with console.seeded(0):
            term = training.world_model_loss(torch.arange(48).view(8, 6), h)[name]
        inputs = (h, model.predictor.keep, model.encoder.embedding)
        return torch.autograd.grad(term, inputs, materialize_grads=True)

    for name, positions in {"error": [0, 1, 2, 3, 4, 5], "kl": [0, 4], "sigreg": [2]}.items():
        states, predictor, embedding = gradients(name)
        assert [t for t in range(6) if states[:, t].any()] == positions  # 5 is only a target
        assert predictor.any() == (name != "sigreg") and not embedding.any()
        with monkeypatch.context() as patch:
            patch.setattr(train, "SHARE", 1)
            whole = gradients(name)[0]
        torch.testing.assert_close(states, train.SHARE * whole)
