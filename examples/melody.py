"""Compose a melody with an LSTMCell, one note at a time, and write it as a MIDI file.

Default: the fiddle tunes of Ryan's Mammoth Collection (1883), from music21's corpus.
"""

import math
import re
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from types import ModuleType

import torch
from music21 import Music21Exception, abcFormat, note, pitch, stream
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils.rnn import pad_sequence

import seqext
from common import batches, hold_out, libraries, options, print_table, temperature, train
from files import package_file, read_text, reading

HIDDEN, BATCH = 128, 32
LONGEST = 128  # notes of a tune that are learned and scored, and the most that are composed
BOUNDARY = 0  # the token before a tune's first note and after its last
REST = -1
PADDING = -100  # the target that cross_entropy ignores

Note = tuple[int, Fraction]  # a MIDI pitch or REST, and a length in quarter notes
State = tuple[Tensor, Tensor]


class Composer(nn.Module):
    def __init__(self, library: ModuleType, tokens: int) -> None:
        super().__init__()
        self.cell = library.LSTMCell(tokens, HIDDEN)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(HIDDEN, tokens))

    def step(self, notes: Tensor, state: State | None) -> State:
        return self.cell(one_hot(notes, self.cell.input_size).float(), state)

    def loss(self, tunes: Tensor) -> Tensor:
        """Of predicting each note from those before it. `tunes` is (batch, notes), padded."""
        state, outputs = None, []
        for notes in tunes[:, :-1].clamp(min=BOUNDARY).unbind(1):
            state = self.step(notes, state)
            outputs.append(state[0])
        logits = self.head(torch.stack(outputs, 1))
        return cross_entropy(logits.flatten(0, 1), tunes[:, 1:].flatten())

    @torch.no_grad()
    def compose(self, temperature: float) -> list[int]:
        """One call of `seqext.unroll`, which feeds each sampled note back."""
        temperature = min(max(temperature, 1e-30), 1e30)  # within float32's range

        def sample(
            bias: Tensor, carried: tuple[Tensor, State]
        ) -> tuple[Tensor, tuple[Tensor, State]]:
            state = self.step(*carried)
            logits = self.head(state[0]) + bias
            probabilities = ((logits - logits.amax(1, keepdim=True)) / temperature).softmax(1)
            token = torch.multinomial(probabilities, 1)[:, 0]
            return token, (token, state)

        biases = torch.zeros(LONGEST, 1, self.cell.input_size)
        biases[: LONGEST // 4, :, BOUNDARY] = -math.inf  # too early to end
        start = torch.tensor([BOUNDARY]), (torch.zeros(1, HIDDEN), torch.zeros(1, HIDDEN))
        tokens = [*seqext.unroll(sample, biases, start)[0].flatten().tolist(), BOUNDARY]
        return tokens[: tokens.index(BOUNDARY)]


def parse_tune(abc: str) -> tuple[Note, ...]:
    """The notes as written: repeats once, no grace notes, and the top note of a chord."""
    if not re.search(r"^\s*K:", abc, re.MULTILINE):
        raise ValueError("no key (a K: line)")
    abc = re.sub(r"\[([KLM]:.*?)\]", r"\n\1\n", abc)  # music21 would skip an inline [K:G]
    if not re.search(r"^\s*(L:|M: *[C\d])", abc, re.MULTILINE):
        abc = "L:1/8\n" + abc
    handler = abcFormat.ABCHandler(abcVersion=(2, 1, 0))  # where accidentals last to the bar line
    handler.process(abc + "\n")
    notes: list[Note] = []
    for token in handler.tokens:
        if not isinstance(token, abcFormat.ABCNote) or token.inGrace or not token.quarterLength:
            continue
        names = [part.pitchName for part in getattr(token, "subTokens", [token])]
        height = max((pitch.Pitch(name).midi for name in names if name), default=REST)
        length = Fraction(token.quarterLength).limit_denominator(96)
        if token.activeTuplet:
            length *= Fraction(token.activeTuplet.tupletMultiplier())
        if token.tie in ("continue", "stop") and notes and notes[-1][0] == height:
            length += notes.pop()[1]
        if length > 64:
            raise ValueError(f"{token.src} lasts over 64 quarter notes")
        notes.append((height, length))
    if not notes:
        raise ValueError("no notes")
    return tuple(notes)


def read_tunes(path: Path) -> Iterator[tuple[Note, ...]]:
    """The tunes in an ABC file. Each runs from its X: line to the next one or an empty line."""
    header, *parts = re.split(r"^(?=[ \t]*X:)", read_text(path), flags=re.MULTILINE)
    defaults = "".join(re.findall(r"^[LM]:.*\n", header, re.MULTILINE))  # they hold for every tune
    tunes = [defaults + re.split(r"\n\s*\n", part)[0] for part in parts]
    with reading(path):
        if not tunes:
            raise ValueError("no ABC tune here: each starts with an X: line")
        for number, tune in enumerate(tunes, 1):
            try:
                yield parse_tune(tune)
            except (Music21Exception, ValueError, ArithmeticError, LookupError) as error:
                raise ValueError(f"tune {number}: {error}") from error


def load(path: Path) -> tuple[list[Note], Tensor]:
    """The distinct notes, and the tunes as rows of tokens: a note's index plus 1."""
    files = sorted(path.glob("*.[aA][bB][cC]")) if path.is_dir() else [path]
    tunes = list(dict.fromkeys(tune for file in files for tune in read_tunes(file)))
    with reading(path):
        if len(tunes) < 5:
            raise ValueError(f"{len(tunes)} distinct ABC tunes are too few; 5 are needed")
    notes = sorted({each for tune in tunes for each in tune[:LONGEST]})
    token = {each: i for i, each in enumerate(notes, 1)}
    rows = [[BOUNDARY, *(token[each] for each in tune[:LONGEST]), BOUNDARY] for tune in tunes]
    return notes, pad_sequence([torch.tensor(row[: LONGEST + 1]) for row in rows], True, PADDING)


def write_midi(melody: list[Note], path: Path) -> None:
    part = stream.Part()
    for height, length in melody:
        sound = note.Rest() if height == REST else note.Note(midi=height)
        sound.quarterLength = length
        part.append(sound)
    part.write("midi", path)
    print(f"\nWrote {len(melody)} notes to {path}")


def main() -> None:
    parser = options(__doc__, steps=600, out="melody.mid")
    parser.add_argument("--data", type=Path, help="a file of tunes in ABC notation, or a directory")
    parser.add_argument("--temperature", type=temperature, default=0.8, help="higher is wilder")
    args = parser.parse_args()
    notes, tunes = load(args.data or package_file("music21", "corpus/ryansMammoth"))
    print(f"{len(tunes)} tunes, {len(notes)} distinct notes")
    training, held_out = hold_out(len(tunes))
    seen, unseen = (tunes[part, 1:][tunes[part, 1:] != PADDING] for part in (training, held_out))
    counts = seen.bincount(minlength=len(notes) + 1) + 1
    rows = [["frequencies", f"{-(counts / counts.sum()).log2()[unseen].mean():.3f}", ""]]
    melodies = {}
    for name, library in libraries(args):
        model = Composer(library, len(notes) + 1)
        losses = map(model.loss, (tunes[batch] for batch in batches(training, BATCH)))
        seconds = train(model, losses, args.steps, name, rate=0.02, max_norm=1.0)
        with torch.no_grad():
            bits = model.loss(tunes[held_out]) / math.log(2)
        rows.append([name, f"{bits:.3f}", f"{seconds:.1f} s"])
        melodies[name] = [notes[token - 1] for token in model.compose(args.temperature)]
    print_table(["model", "held-out bits per note", "training"], rows)
    write_midi(melodies["seqext"], args.out)


if __name__ == "__main__":
    main()
