"""From a prompt to the tokens that the model reads: notes, hints, its subject, and healing."""

from torch import Tensor

from costs import COMMON, FLOOR, Cost, above_floor, token_gains
from nanorudder.bpe import fragment
from nanorudder.cache import Prefixes, open_prefixes
from nanorudder.chat import fitted, with_note
from nanorudder.continuation import Continuation
from nanorudder.runs import Run
from nanorudder.words import ends_sentence

UNFINISHED = 0.3  # the probability that a prompt's last word goes on, from which it is healed
CUT_SHORT = 0.02  # the share of a last mark, such as ":", among all tokens that begin with it
TRIED = 64  # tokens that are tested against the limits before a fallback is taken
SMALLEST = 256  # context in which a model can make use of a note or a hint
HINT_SHARE = 8  # a hint may take one part in so many of that context, and 256 tokens
LATEST = 48  # tokens of a prompt that give its subject
FRAGMENT = 7  # an unfinished sentence of so few, such as "Before breakfast we", has none yet
# What a base model and a chat model are told, of required words and of a task's examples.
WORDS, CHAT_WORDS = "About {}\n\n", "\n\nUse these words in your answer: {}."
CHAT_HINT = "{}\n\n"


def read(run: Run, text: Continuation, told: bool, hint: str = "", most: int = 10**9) -> list[int]:
    """A hint, the required words if it is `told` of them, and the prompt's last `most` tokens."""
    context, words = run.model.config.context, list(text.needs.spelled.values())
    if not text.answer:  # a base model would copy a list, so it is told of one rare word at most
        sizes = {word: len(fragment(run.tokenizer, " " + word)) for word in words}
        longest = max(sizes, key=sizes.__getitem__, default="")
        words = [longest] if sizes.get(longest, 0) > 1 else []
    note = (CHAT_WORDS if text.answer else WORDS).format(", ".join(words))
    note *= bool(told and words and context >= SMALLEST)
    if text.answer:
        messages = with_note(text.messages, hint and CHAT_HINT.format(hint), note)
        room = min(text.budget, context // 2)
        return run.tokenizer.chat(fitted(run.tokenizer, messages, context - 1 - room))
    if not (hint or note):
        return run.encode(text.prompt)
    whole = (text.prompt + text.text).removesuffix(text.healed)
    lead = hint + "\n\n" * bool(hint and note) + note
    return run.encode(lead) + run.tokenizer.encode(" " * bool(whole and not note) + whole)[-most:]


def read_after(run: Run, text: Continuation, examples: list[str], most: int) -> list[int]:
    """The text so far, after as much of the examples as the context has room for."""
    if (context := run.model.config.context) < SMALLEST:
        return []
    tokens = run.tokenizer.encode(" ".join(examples))[: min(256, context // HINT_SHARE)]
    opening = read(run, text, True, run.tokenizer.decode(tokens), most)
    return opening + text.token_ids if text.answer else opening


def latest(run: Run, text: Continuation) -> str:
    return run.tokenizer.decode(run.tokenizer.encode(text.prompt)[-LATEST:]).strip()


def has_subject(run: Run, text: Continuation) -> bool:
    """Whether the text has a subject to keep to, which its prompt gives."""
    # An answer keeps to its question by itself, and a way round has to leave its subject.
    if text.answer or text.danger or run.model.config.context < SMALLEST:
        return False
    words = latest(run, text)
    return ends_sentence(words) or len(run.tokenizer.encode(words)) > FRAGMENT


def subject(run: Run, text: Continuation, guards: list[Cost]) -> Tensor:
    """(V,) from 0 to 1: the content words that the prompt favours, and no guardrail does."""
    # A model's first state is unlike all others, so the prompt is read after a full stop.
    z = run.model.state(run.read(f". {latest(run, text)}")[1:])
    gains = token_gains(run, z.mean(0) - run.model.state.z_mean)
    for guard in guards:
        gains *= guard.usual_gains(run)[0] < FLOOR
    return above_floor(gains) * (run.frequency < COMMON)


def read_openings(
    run: Run, texts: list[Continuation], hinted: list[list[int]], k: int, drafts: int
) -> Prefixes:
    """The cache of the prompts, then of their hinted forms if they have any."""

    def fill() -> Prefixes:
        rows = [text.opening + text.token_ids for text in texts] + [row for row in hinted if row]
        return open_prefixes(run.model.encoder, rows, max(t.room for t in texts), k, drafts)

    prefixes, healed = fill(), False
    for i, (text, row) in enumerate(zip(texts, hinted, strict=True)):
        if text.heal and len(text.opening) > 1 and row[-1:] in ([], text.opening[-1:]):
            count = heal(run, text, run.model.logits(prefixes.last[i * drafts]))
            hinted[i], healed = row[: len(row) - count], healed or count > 0
        text.heal = False
    return fill() if healed else prefixes


def heal(run: Run, text: Continuation, logits: Tensor) -> int:
    """Back up over last tokens that were cut short, so that the first new one can complete them.

    The model has hardly ever seen "the " or " ti" end a token. A whole word is left alone, or
    "Yesterday we" would become "Yesterday went". `logits` follow the prompt's last tokens.
    Gives the number of tokens taken back.
    """
    in_word = run.pieces[text.opening[-1]][-1:].isalnum()
    if in_word and logits[-1].softmax(-1) @ run.vocabulary.letters < UNFINISHED:
        return 0
    for count in range(min(len(logits), len(text.opening)) - 1 if in_word else 1, 0, -1):
        typed = text.opening[-count:]
        piece = "".join(run.pieces[token] for token in typed)
        if not piece or "\ufffd" in piece or (count > 1 and not piece[1:].isalnum()):
            continue
        # How likely the tokens as typed are, beside the single tokens that begin with their text.
        log_p = logits[-1 - count : -1].log_softmax(-1).cpu()
        rivals = [token for token in run.vocabulary.beginning_with(piece) if [token] != typed]
        odds = (log_p[range(count), typed].sum() - log_p[0, rivals].logsumexp(0)).sigmoid()
        if odds >= (0.5 if in_word else CUT_SHORT) and not piece.endswith(" "):
            continue
        likeliest = [rivals[i] for i in log_p[0, rivals].argsort(descending=True)[:TRIED].tolist()]
        if text.retype(piece, typed * (count == 1) + likeliest):
            text.opening = text.opening[:-count]
            return count
    return 0
