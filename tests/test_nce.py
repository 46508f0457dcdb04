import itertools
import json
import math
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from conftest import script, toy
from planted import evenly, planted, state_is, token

import disk
import nce_train
import plan
from disk import DATA
from nanorudder import Planner, generate
from nanorudder.bench.partition import joint_perplexity, log_z_bounds
from nanorudder.models.loading import load_run
from nanorudder.training.first_use import make_run
from nanorudder.writing import samples
from nanorudder.writing.requests import requests_of
from nce_train import CONTINUATION, PREFIX, energy, lexical_features


@pytest.fixture(scope="module")
def trace(tmp_path_factory):
    done = script("nce_train.py", "--demo", "--json", cwd=tmp_path_factory.mktemp("demo"))
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def trained(run):
    before = {name: value.clone() for name, value in run.model.state_dict().items()}
    saved, report = nce_train.train_real(run, DATA / "sample", 1500)
    disk.save_file(run.folder / "residual.pt", "residual energy", saved)
    yield before, report
    (run.folder / "residual.pt").unlink()  # or it would be a term in every later test's energy


def test_the_demo_lowers_the_loss_and_puts_positives_below_negatives(trace):
    assert trace["loss_before"] == pytest.approx(2 * math.log(2))
    assert trace["loss_after"] < trace["loss_before"] / 2
    assert trace["params_after"] != trace["params_before"]
    assert trace["energy_positive"] < 0 < min(trace["energy_negative"], trace["energy_adversarial"])
    assert trace["optimizer"]["state"]["step"] == trace["steps"]
    assert trace["reduced"] is True


def test_the_demo_is_deterministic(trace, call):
    assert json.loads(call(nce_train, "--demo", "--json")) == trace


def test_every_repetition_of_a_positive_loses_to_it(trace):
    def score(prefix, text):
        features = torch.tensor(lexical_features(prefix, text))
        return energy(torch.tensor(trace["params_after"]), features)

    for prefix, positives, _ in disk.read_contrasts(DATA / "nce_demo.jsonl"):
        for text in positives:
            stutter = " ".join(f"{word} {word}" for word in text.split())
            for cheat in (*nce_train.adversaries(text), stutter, f"{text} {text}"):
                assert score(prefix, cheat) > score(prefix, text), cheat


def test_the_demo_fails_when_nothing_is_learned(refusal):
    assert "the loss falls" in refusal(nce_train, "--demo", "--lr", 0)


def test_a_users_records_weights_and_steps_are_used(call, refusal):
    record = {"prefix": "We", "positives": ["walked home slowly."], "negatives": ["go go go go"]}
    Path("mine.jsonl").write_text(json.dumps(record))
    flags = ["--records", "mine.jsonl", "--steps", 7, "--init", 0, 0, 0, 1, 1, 1, -0.5, "--json"]
    trace = json.loads(call(nce_train, *flags))
    assert (trace["steps"], trace["params_before"]) == (7, [0, 0, 0, 1, 1, 1, -0.5])
    Path("mine.jsonl").write_text(
        f"{json.dumps(record)}\n\n{json.dumps(record | {'negatives': []})}"
    )
    assert 'line 3: "negatives"' in refusal(nce_train, *flags)


def test_real_training_separates_and_leaves_the_language_model_bit_identical(run, trained):
    before, report = trained
    assert report["auc"] > 0.7 and report["loss_after"] < report["loss_before"]
    assert all(torch.equal(value, before[name]) for name, value in run.model.state_dict().items())
    assert joint_perplexity(run, 32, 0)["pessimistic gain, nats a text"] > 0


def test_no_document_is_in_two_splits(run):
    lines = [json.dumps({"text": letter * 400}) for letter in "bcdfghjkqx"]
    Path("letters.jsonl").write_text("\n".join(lines))
    lexicon, splits = nce_train.split_examples(run, Path("letters.jsonl"), 1000)
    letters = [set(run.tokenizer.decode(split.flatten().tolist())) for split in splits]
    assert [len(found) for found in letters] == [3, 1, 2] and len(set.union(*letters)) == 6
    rest = set("bcdfghjkqx") - set.union(*letters)
    assert set(nce_train.phrases(" ".join(letter * 400 for letter in rest))[0]) < lexicon
    assert len(lexicon) == 4 + 3  # those four words, and their pairs


def test_negatives_share_the_prefix_and_length_and_come_from_the_uncut_model(run):
    data = torch.tensor([run.encode("It was a long day. " * 12)[: PREFIX + CONTINUATION]] * 200)
    drawn = nce_train.resampled(run, data, seed=0)
    assert drawn.shape == data.shape and torch.equal(drawn[:, :PREFIX], data[:, :PREFIX])
    log_p = run.model.logits(run.model.encoder(drawn)[:, PREFIX - 1 : -1]).log_softmax(-1)
    entropy = torch.special.entr(log_p.exp()).sum(-1).mean()
    # A lower temperature or a top-k cut would make the samples less surprising than this.
    assert abs(log_p.gather(2, drawn[:, PREFIX:, None]).mean() + entropy) < 0.1


def test_the_two_estimates_bracket_an_exact_log_z():
    torch.manual_seed(0)
    chances = torch.tensor([0.6, 0.3, 0.1])
    texts = torch.tensor(list(itertools.product(range(3), repeat=4)))
    p, energies = chances[texts].prod(1), torch.randn(len(texts))
    exact = (p * (-energies).exp()).sum().log()
    lower, upper = log_z_bounds(energies[p.multinomial(20_000 * 16, True).view(-1, 16)])
    assert exact - 0.1 < lower.mean() < exact < upper.mean() < exact + 0.1


def test_the_residual_is_a_term_that_lowers_its_energy_of_what_is_written(
    run, trained, football, capsys
):
    residual, prompts = nce_train.open_residual(run), ["My friend", "It was"] * 12

    def energies(**settings):
        texts = generate(Planner(run, [football], **settings), prompts, 32, ignore_eos=True)
        rows = [torch.tensor([run.encode(text.prompt) + text.token_ids]) for text in texts]
        read = [nce_train.text_features(run, x, x.size(1) - 32, residual.lexicon) for x in rows]
        return texts, torch.cat([energy(residual.parameters, features) for features, _ in read])

    # Beside -log p it is a small correction, which would take hundreds of texts to show.
    alone = {"gamma": 1, "terms": [plan.task]}
    (texts, judged), (plain, unjudged) = energies(**alone), energies(**alone, residual="none")
    terms = torch.tensor([text.energy["residual"] for text in texts])
    torch.testing.assert_close(terms, judged / CONTINUATION, atol=1e-3, rtol=0)
    assert judged.mean() < unjudged.mean() - 0.5 and plain[0].energy["residual"] == 0
    assert capsys.readouterr().err.count("using the residual energy") == 2  # the test's own too


def test_a_long_text_is_judged_in_pieces_and_not_only_by_its_end():
    run = planted({"abc": evenly("bc")})
    parameters = torch.zeros(run.model.config.width + 15)
    parameters[token("b")] = 1  # on the share of that word, less the background's third
    residual = nce_train.Residual(run, Path(), {"parameters": parameters, "lexicon": torch.ones(0)})
    text = [token("b")] * 20 + [token("c")] * 60
    found = torch.cat((torch.eye(len(run.pieces))[text], torch.zeros(80, 3)), dim=1)
    assert residual([token("a")], text, found).item() == pytest.approx(20 / 80 - 1 / 3, abs=1e-5)


def test_a_residual_energy_that_the_search_cannot_use_is_named(run, trained, football, capsys):
    generate(Planner(run), "We", 4)
    assert "residual energy" in capsys.readouterr().err
    generate(Planner(run, [football]), "We", 4)
    generate(Planner(run, residual="none"), "We", 4)
    assert "not used" not in capsys.readouterr().err


def test_an_energy_older_than_its_run_is_passed_over_and_may_be_replaced(corpus, call, capsys):
    folder = toy(corpus, "--context", 48, "--steps", 2).folder
    flags = ["--data", DATA / "sample/code.jsonl", "--examples", 10, "--steps", 1]
    call(nce_train, *flags)
    make_run(["--resume", "--steps", "3"])
    assert not Planner(load_run(folder)).residual
    assert "older than its weights" in capsys.readouterr().err
    call(nce_train, *flags)
    assert Planner(load_run(folder)).residual


def test_the_demo_shows_one_record_before_and_after(call):
    rows = re.findall(r"(positive|negative|cheat)  +(\S+) -> (\S+)", call(nce_train, "--demo"))
    data, model, cheat = (float(after) for *_, after in rows)
    assert data < min(model, cheat) and {before for _, before, _ in rows} == {"+0.00"}


def test_resampling_follows_the_softmax_of_minus_the_energy():
    picks = [samples.resample([0, math.log(4)], seed) for seed in range(500)]
    assert picks.count(0) / 500 == pytest.approx(0.8, abs=0.06)


def test_the_search_and_samples_both_avoid_what_a_planted_energy_dislikes():
    run = planted({"abc": evenly("bc")})
    parameters = torch.zeros(run.model.config.width + 15)
    parameters[token("b")] = 1000  # on the share of that word
    saved = {"parameters": parameters, "lexicon": torch.tensor([])}
    planner = Planner(run, [state_is("z")], residual=nce_train.Residual(run, Path(), saved))
    plain = Planner(run, [state_is("z")])
    judged, unjudged = (generate(each, [" a"] * 20, 16) for each in (planner, plain))
    assert sum(t.text.count("b") for t in judged) < 0.85 * sum(t.text.count("b") for t in unjudged)
    [request] = requests_of(" a", 3)
    assert samples.best_of(replace(planner, mode="free"), request, 64).result.text == " c c c"
