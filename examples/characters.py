"""Train a character language model, then sample from it. Default: Python's own help topics."""

import math
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics
from types import ModuleType

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from common import draw, libraries, options, print_table, temperature, train
from files import read_text, reading

EMBEDDING, HIDDEN, BATCH = 32, 256, 32
CHUNK = 64  # gradients flow back this many characters; the state is carried further

State = tuple[Tensor, Tensor]


class LanguageModel(nn.Module):
    def __init__(self, library: ModuleType, alphabet_size: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(alphabet_size, EMBEDDING)
        self.lstm = library.LSTM(EMBEDDING, HIDDEN)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(HIDDEN, alphabet_size))

    def forward(self, characters: Tensor, state: State | None) -> tuple[Tensor, State]:
        output, state = self.lstm(self.embedding(characters), state)
        return self.head(output), state


def load(path: Path | None) -> tuple[list[str], Tensor, Tensor]:
    """The alphabet, and as indices into it, the first nine tenths of the text and the rest."""
    if path is None:
        # The topics overlap: without this, held-out paragraphs would also be trained on.
        text = "\n\n".join(dict.fromkeys("\n\n".join(topics.values()).split("\n\n")))
    else:
        with reading(path):
            if len(text := read_text(path)) < 1000:
                raise ValueError(f"{len(text)} characters are too few; 1000 are needed")
    alphabet = sorted(set(text))
    index = {character: i for i, character in enumerate(alphabet)}
    encoded = torch.tensor([index[character] for character in text])
    return alphabet, *encoded.tensor_split([len(text) * 9 // 10])


def one_pass(model: LanguageModel, text: Tensor) -> Iterator[Tensor]:
    """The loss at each character, chunk by chunk, reading `text` at BATCH places at once."""
    streams = text[: len(text) // BATCH * BATCH].view(BATCH, -1).T
    state = None
    for inputs, targets in zip(streams[:-1].split(CHUNK), streams[1:].split(CHUNK), strict=True):
        logits, (h, c) = model(inputs, state)
        state = h.detach(), c.detach()  # truncates backpropagation through time
        yield cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")


def losses(model: LanguageModel, text: Tensor) -> Iterator[Tensor]:
    while True:
        yield from (loss.mean() for loss in one_pass(model, text))


@torch.no_grad()
def sample(model: LanguageModel, prompt: Tensor, length: int, temperature: float) -> list[int]:
    sampled, inputs, state = [], prompt, None
    for _ in range(length):
        logits, state = model(inputs, state)
        inputs = draw(logits[-1], temperature)
        sampled.append(inputs.item())
    return sampled


def main() -> None:
    parser = options(__doc__, steps=1000)
    parser.add_argument("--data", type=Path, help="a UTF-8 text file")
    parser.add_argument("--temperature", type=temperature, default=0.7, help="higher is wilder")
    args = parser.parse_args()
    alphabet, training, held_out = load(args.data)
    counts = training.bincount(minlength=len(alphabet)) + 1
    rows = [["frequencies", f"{-(counts / counts.sum()).log2()[held_out].mean():.3f}", ""]]
    for name, library in libraries(args):
        model = LanguageModel(library, len(alphabet))
        seconds = train(model, losses(model, training), args.steps, name, rate=0.01, max_norm=0.5)
        with torch.no_grad():
            bits = torch.cat(list(one_pass(model, held_out))).mean() / math.log(2)
        rows.append([name, f"{bits:.3f}", f"{seconds:.1f} s"])
        sampled = sample(model, held_out[:100], 500, args.temperature)
        print(f"\nSampled on {name}:\n\n{''.join(alphabet[i] for i in sampled)}\n")
    print_table(["model", "held-out bits per character", "training"], rows)


if __name__ == "__main__":
    main()
