"""A run: one folder that holds a model, its tokenizer, a sample of its states, and its heads.

out/NAME/run.pt     everything but a pretrained encoder, whose weights stay where they are
out/NAME/heads/     the heads fitted on this run
"""

import uuid
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from nanorudder import fast, pretrained
from nanorudder.bpe import BPE, Tokenizer
from nanorudder.cli import number_format, say
from nanorudder.files import FORMAT as FORMAT
from nanorudder.files import OUT as OUT
from nanorudder.files import digest as digest
from nanorudder.files import load_file as load_file
from nanorudder.files import save_file as save_file
from nanorudder.folders import fitted_run, latest_run, note_latest
from nanorudder.folders import model_folder as model_folder
from nanorudder.format1 import migrated
from nanorudder.research.variants import build
from nanorudder.text import InputError
from wm import Config, WorldModel, whitener

COMMON = 3e-4  # tokens more frequent than this mostly hold a sentence together
COMMONEST = 256  # tokens that an imagined action mixes: more are truer, and slower
USUAL = 2048  # the commonest tokens, which stand in for all in the probability of one


@dataclass
class Run:
    folder: Path
    model: WorldModel
    tokenizer: Tokenizer
    origin: dict[str, Any]  # the BPE's merges and the parts, or a pretrained model's name
    background: Tensor  # (N, C) the encoder's states h on ordinary text: every head's negatives
    frequency: Tensor  # (V,) each token's mean probability on that text
    report: dict[str, float]
    # New whenever the weights are, so that a head or an energy knows the run it was fitted on.
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def device(self) -> torch.device:
        return self.background.device

    @property
    def imagines(self) -> bool:
        """Whether its predictor has been trained."""
        return self.origin.get("imagines", True)

    @cached_property
    def ordinary(self) -> Tensor:
        """(N, C): the background as z."""
        return self.model.state(self.background).detach()

    @cached_property
    def whitening(self) -> Tensor:
        """(C, C): evens out the directions of z, which a short training leaves uneven."""
        if "name" in self.origin:  # a frozen encoder's z is whitened already
            return torch.eye(self.model.config.width, device=self.device)
        return whitener(self.ordinary)

    @cached_property
    def metric(self) -> Tensor:
        """(C, C): turns a gradient into a move of the kind that real states make."""
        return (self.whitening @ self.whitening).cpu().inverse().to(self.device)

    @cached_property
    def mean_token(self) -> Tensor:
        """(C,): the token head's mean row on ordinary text."""
        parts = zip(
            self.frequency.split(4096), self.model.encoder.token_head.split(4096), strict=True
        )
        return torch.stack([share @ rows.float() for share, rows in parts]).sum(0)

    @cached_property
    def by_frequency(self) -> Tensor:
        """(V,): the tokens, commonest first."""
        return self.frequency.argsort(descending=True)

    @cached_property
    def commonest(self) -> tuple[fast.Product, Tensor, fast.Product]:
        """For the commonest tokens: the map from z to their logits, and to their mean action."""
        tokens, state = self.by_frequency[:COMMONEST], self.model.state
        head = self.model.encoder.token_head[tokens].float()
        bias = head @ state.to_h(torch.zeros_like(state.z_mean))
        return fast.product(head @ state.inverse.T), bias, fast.product(self.model.action(tokens).T)

    def expected_action(self, z: Tensor) -> Tensor:
        to_logits, bias, mix = self.commonest
        return mix((to_logits(z) + bias).softmax(-1))

    @cached_property
    def usual_logits(self) -> fast.Product:
        return fast.product(self.model.encoder.token_head[self.by_frequency[:USUAL]])

    def chances(self, z: Tensor, tokens: Tensor) -> Tensor:
        """Roughly, the probability (R, K, N) that each token (R, N) follows each z (R, K, C)."""
        head, h = self.model.encoder.token_head, self.model.state.to_h(z)
        others = self.usual_logits(h.to(head.dtype)).float().logsumexp(-1, keepdim=True)
        return (h @ head[tokens].float().mT - others).sigmoid()

    @cached_property
    def pieces(self) -> list[str]:
        """The text of each token, in the middle of a text."""
        lead, decode = self.tokenizer.encode("a"), self.tokenizer.decode
        skip, known = len(decode(lead)), range(min(self.tokenizer.size, len(self.frequency)))
        pieces = [decode([*lead, token])[skip:] for token in known]
        return pieces + [""] * (len(self.frequency) - len(pieces))

    @cached_property
    def alphabetical(self) -> list[int]:
        return sorted(range(len(self.pieces)), key=self.pieces.__getitem__)

    @cached_property
    def silent(self) -> Tensor:
        """The tokens that write nothing visible: white space, and the end of the text."""
        tokens = [token for token, piece in enumerate(self.pieces) if not piece.strip()]
        return torch.tensor(tokens, device=self.device)

    @cached_property
    def letters(self) -> Tensor:
        """(V,): 1 for the tokens that carry on a word."""
        return self.frequency.new_tensor([piece[:1].isalnum() for piece in self.pieces])

    @cached_property
    def continues(self) -> Tensor:
        """(V,): false for the tokens that end a text."""
        ends = torch.tensor(self.tokenizer.ends, device=self.device)
        return torch.ones_like(self.frequency).index_fill(0, ends, 0) > 0

    @cached_property
    def content(self) -> Tensor:
        """(V,): true for the tokens that carry a text's subject, and not its grammar."""
        return (self.frequency < COMMON) & self.continues

    @cached_property
    def stems(self) -> Tensor:
        """(V,): equal for content tokens that begin alike, as "Kick" and " kicked" do; else -1."""
        ids: dict[str, int] = {}
        stems = [ids.setdefault(piece.strip().lower()[:4], len(ids)) for piece in self.pieces]
        return torch.tensor(stems, device=self.device).where(self.content, -1)

    @cached_property
    def token_space(self) -> tuple[Tensor, Tensor, Tensor]:
        """The embeddings' mean, a matrix that whitens them, and the length (V,) of each then."""
        embeddings = self.model.encoder.embedding
        some = embeddings[:: len(embeddings) // 50_000 + 1].cpu().float()
        mean, whitening = some.mean(0).to(self.device), whitener(some, 0).to(self.device)
        lengths = [((rows - mean) @ whitening).norm(dim=-1) for rows in embeddings.split(4096)]
        return mean, whitening, torch.cat(lengths).clamp(min=1e-12)

    def token_likeness(self, weights: Tensor) -> Tensor:
        """(V,): each token's cosines to all tokens, summed with these weights (V,).

        It goes piece by piece, since a large model's embeddings have no room for a copy.
        """
        mean, whitening, lengths = self.token_space
        parts = self.model.encoder.embedding.split(4096)
        pairs = zip((weights / lengths).split(4096), parts, strict=True)
        total = torch.stack([share @ (rows - mean) for share, rows in pairs]).sum(0)
        direction = total @ whitening @ whitening
        return torch.cat([(rows - mean) @ direction for rows in parts]) / lengths

    @property
    def frame(self) -> list[int]:
        """What comes before ordinary text and examples. A chat model reads them as its answers."""
        return self.origin.get("frame") or self.tokenizer.start

    def encode(self, text: str) -> list[int]:
        """The tokens of a document that begins with `text`."""
        return self.tokenizer.start + self.tokenizer.encode(text) or [self.tokenizer.eos]

    @torch.no_grad()
    def read(self, text: str) -> Tensor:
        """The state h (T, C) after each token of a text, read one context at a time."""
        start, tokens = self.frame, self.tokenizer.encode(text)
        size = min(self.model.config.context, 1024) - len(start)
        windows = [start + tokens[i : i + size] for i in range(0, len(tokens), size)]
        states = [self.model.encoder(torch.tensor([w], device=self.device)) for w in windows]
        return torch.cat([h[0, len(start) :] for h in states])


def save_run(run: Run, training: dict[str, Any] | None = None) -> None:
    """`training` is what train.py needs to resume."""
    weights = run.model.state_dict()
    if "name" in run.origin:
        weights = {name: w for name, w in weights.items() if not name.startswith("encoder.")}
    contents = {
        "config": asdict(run.model.config),
        "weights": weights,
        "origin": run.origin,
        "background": run.background.half(),
        "frequency": run.frequency,
        "report": run.report,
        "identity": run.identity,
        "training": training,
    }
    save_file(run.folder / "run.pt", "run", contents)
    note_latest(run.folder)


def load_run(folder: str | Path, device: str = "cpu", dtype: str = "float32") -> Run:
    folder = Path(folder)
    if not (folder / "run.pt").is_file():
        raise InputError(f"{folder} holds no run (no run.pt)")
    saved = migrated(load_file(folder / "run.pt", "run"))
    origin, weights = saved["origin"], saved["weights"]
    # Only the encoder may be bfloat16: states, heads, energies and sampling stay in float32.
    kind = number_format(dtype, device) if "name" in origin or dtype != "auto" else torch.float32
    tokenizer: Tokenizer
    if "name" in origin:
        source = pretrained.locate_again(origin, folder)
        hidden = weights["predictor.down.weight"].size(1)
        model = WorldModel(pretrained.open_encoder(source, kind, device), hidden)
        tokenizer = pretrained.PretrainedTokenizer(source)
        weights = model.encoder.state_dict(prefix="encoder.") | weights
    else:
        model = build(Config(**saved["config"]), origin["parts"])
        tokenizer = BPE(origin["merges"])
    if model.config != Config(**saved["config"]):
        raise InputError(f"{folder} was fitted on another model than {origin['name']} is now")
    if (training := saved["training"]) and training["step"] < training["steps"]:
        progress = f"step {training['step']} of {training['steps']}"
        say(f"warning: {folder} stopped at {progress}; train.py --resume finishes it")
    model.load_state_dict(weights, assign=True)
    model.requires_grad_(False).eval().to(device)
    if "name" in origin:
        pretrained.speed_up(model.encoder)
        fast.pack(model.predictor, differentiable=True)
    else:
        model.encoder.to(kind)
    background, frequency = saved["background"].float().to(device), saved["frequency"].to(device)
    report, identity = saved["report"], saved["identity"]
    return Run(folder, model, tokenizer, origin, background, frequency, report, identity)


@torch.inference_mode(False)  # gradients pass through the predictor, whatever the caller does
def open_run(
    run: str | None = None, model: str | None = None, device: str = "cpu", dtype: str = "auto"
) -> Run:
    """The run in folder `run`, or of pretrained `model`, or the latest; made first if need be."""
    number_format(dtype, device)  # refuses an unknown one
    folder = Path(run) if run else fitted_run(str(model)) if model else latest_run()
    if folder is None:
        from train import train  # here, because nothing else in the library needs it

        if model:
            say(f"first use of {model}: this takes a few minutes, once")
        else:
            say("no run yet: training the default one first (train.py --wm 1 --sigreg-z)")
        flags = ["--model", str(model)] if model else ["--wm", "1", "--sigreg-z"]
        flags += ["--dtype", dtype] if model and dtype == "bfloat16" else []  # it may not fit else
        folder = train([*flags, "--device", str(device)])
    elif not (run or model):
        say(f"using the latest run, {folder}")
    return load_run(folder, device, dtype)
