"""The examples read files as people save them, or name the cause in one line."""

import gzip
from fractions import Fraction
from pathlib import Path

import pytest
import soundfile
import torch
from examples_support import idx_bytes, run, wav_bytes

import characters
import images
import melody
import sentences
import streaming
from files import package_file
from tables import read_table

PIXELS, LABELS = idx_bytes(torch.zeros(12, 2, 3)), idx_bytes(torch.arange(12))
AUDIO = wav_bytes(torch.zeros(1000))
CSV = "text,label\n" + "".join(f"film {i},{i % 2}\n" for i in range(10))
TUNE = "X:1\nL:1/8\nK:C\nABC\n\n"

MALFORMED = [
    (characters, "café".encode("cp1252"), "not UTF-8"),
    (characters, "text".encode("utf-16-le"), "not UTF-8"),
    (characters, "short", "5 characters are too few"),
    (melody, "Dear diary", "no ABC tune"),
    (melody, TUNE * 9, "1 distinct ABC tunes are too few"),
    (melody, TUNE + "X:2\nL:1/8\nABC", "tune 2: no key"),
    (melody, "X:1\nL:1/8\nK:C\n", "tune 1: no notes"),
    (melody, "X:1\nL:1/0\nK:C\nA", "tune 1: division by zero"),
    (melody, "X:1\nK:C\n[AB", "tune 1: Bad chord"),
    (melody, "X:1\nK:C\nA999999", "A999999 lasts over"),
    (sentences, "review,stars\nfine,3\n", "no header line"),
    (sentences, CSV + "warm, funny,1\n", "line 12: more cells than column names"),
    (sentences, CSV + '"open,1\nmore,0\n', "EOF inside string"),
    (sentences, CSV + '"two\nlines",1\nunlabelled\n', "line 14: no label"),
    (sentences, CSV + ",1\n", "line 12: no text"),
    (sentences, CSV + "typo,l\n", "only one row has the label 'l'"),
    (sentences, CSV + "unrated,NA\nunseen,NA\n", "line 12: no label"),
    (sentences, CSV.replace(",1", ",0"), "the same label"),
    (sentences, "text,label\n", "0 distinct rows are too few"),
    (sentences, CSV + '"Jaws is,1\nfine,0\nfor 12",1\n', "line 12: a quotation mark joins"),
    (streaming, b"Dear diary", "not a WAV file"),
    (streaming, AUDIO[:30], "not a WAV file: Error"),
    (streaming, wav_bytes(torch.zeros(1000), rate=44100), "44100 Hz"),
    (streaming, wav_bytes(torch.zeros(0)), "0 samples are too few"),
]


def complaint(example, *paths):
    with pytest.raises(SystemExit) as stopped:
        run(example, "--data", *paths)
    assert "\n" not in stopped.value.code
    return stopped.value.code


def saved(path, content):
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


@pytest.mark.parametrize("example, content, cause", MALFORMED, ids=[row[2] for row in MALFORMED])
def test_malformed(example, content, cause, tmp_path):
    path = saved(tmp_path / "data", content)
    message = complaint(example, path)
    assert message.startswith(f"{path}: ") and cause in message


@pytest.mark.parametrize("example", [characters, images, melody, sentences, streaming])
def test_missing_empty_or_directory_input_is_rejected(example, tmp_path):
    count = 2 if example is images else 1
    missing, empty = tmp_path / "missing", saved(tmp_path / "empty", "")
    assert complaint(example, *[missing] * count) == f"{missing}: No such file or directory"
    for path in empty, tmp_path:
        assert complaint(example, *[path] * count).startswith(f"{path}: ")


@pytest.mark.parametrize(
    "name, pixels, labels, cause",
    [
        ("x", LABELS, PIXELS, "x: not an IDX file of images"),
        ("x", PIXELS, PIXELS, "y: not an IDX file of labels"),
        ("x", PIXELS[:-1], LABELS, "x: its header says (12, 2, 3), and 71 bytes follow"),
        ("x", PIXELS, idx_bytes(torch.arange(11)), "y: 11 labels for 12 images"),
        ("x.gz", PIXELS, LABELS, "x.gz: Not a gzipped file"),
        ("x.gz", gzip.compress(PIXELS)[:-9], LABELS, "x.gz: Compressed file ended"),
    ],
    ids=range(6),
)
def test_malformed_idx(name, pixels, labels, cause, tmp_path):
    assert cause in complaint(images, saved(tmp_path / name, pixels), saved(tmp_path / "y", labels))


def test_missing_package_is_named():
    with pytest.raises(SystemExit, match=r"no_such_package is not installed.*\[examples\]"):
        package_file("no_such_package", "data")


@pytest.mark.parametrize(
    "option", ["--steps=0", "--temperature=nan", "--out=no/such/directory.mid"]
)
def test_bad_options_stop_before_training(option, capsys):
    with pytest.raises(SystemExit):
        run(melody, option)
    assert f"{option.split('=')[1]} is not" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"a, ""b""",None\ncafé,007',
        '\ufeff"text","label"\r\n"a, ""b""",None\r\ncafé,007\r\n\r\n',
        'Reviews\n\nLabel;Text;\nNone;"a, ""b""";\n;;\n 007 ; café ;\n',
        ',text,label\n0,"a, ""b""",None\n1,café,007\n',
        '\ttext\tlabel\n0\t"a, ""b"""\tNone\n1\tcafé\t007\n',
        'id\ttext\tlabel\r1\ta, "b"\tNone\r2\tcafé\t007\r',
        'text,"stars, 1-5",label,split\n"a, ""b""",5,None,train\ncafé,1,007,test\n',
        '"long\nname",text,label\n1,"a, ""b""",None\n2,café,007\n',
        '"text" "label"\n"1" "a, \\"b\\"" "None"\n"2" "café" "007"\n',
        '"text"\t"label"\n"1"\t"a, \\"b\\""\t"None"\n"2"\t"café"\t"007"\n',
        '"text" "label"\n"a, \\"b\\"" "None"\n"café" "007"\n',
        '"","text","label"\n"1","a, ""b""","None"\n"2","café","007"\n',
    ],
)
def test_table_reader_handles_saved_variants(content, tmp_path):
    table = read_table(saved(tmp_path / "data", content))
    assert table[["text", "label"]].values.tolist() == [['a, "b"', "None"], ["café", "007"]]


def test_equal_numbers_are_one_label(tmp_path):
    table = read_table(saved(tmp_path / "data", "text,label\nNA,1\nb,1.0\nc,2.50\nd,2.5\ne,x\n"))
    assert list(table["label"]) == ["1", "1", "2.50", "2.50", "x"]
    assert table["text"].iloc[0] == "NA"


def test_long_text_is_read_whole(tmp_path):
    text = "word, " * 100_000 + "end"
    assert list(read_table(saved(tmp_path / "data", f'text,label\n"{text}",1\n'))["text"]) == [text]


def test_quotation_marks_in_a_tsv_with_no_quoting(tmp_path):
    texts = ['"Jaws is', "fine", 'for 12"', '"Great" film', '"open']
    content = "text\tlabel\n" + "".join(f"{text}\t{i % 2}\n" for i, text in enumerate(texts))
    assert list(read_table(saved(tmp_path / "data", content))["text"]) == texts


@pytest.mark.parametrize("delimiter", ",\t")
def test_quoted_text_of_several_lines(delimiter, tmp_path):
    content = f'text{delimiter}label\n"Well, I\n\nliked it"{delimiter}1\ndull{delimiter}0\n'
    table = read_table(saved(tmp_path / "data", content))
    assert list(table["text"]) == ["Well, I\n\nliked it", "dull"]


def test_spellings_of_a_label_are_one_class(tmp_path):
    content = CSV.replace(",1", ",raté") + "dull,Rate\u0301\n"
    assert {label for _, label in sentences.load(saved(tmp_path / "data", content))} == {
        "0",
        "raté",
    }


def test_text_reader_handles_encodings_and_line_endings(tmp_path):
    alphabet, *parts = characters.load(saved(tmp_path / "data", "\ufeff" + "é雪\r\n" * 400))
    assert "".join(alphabet[i] for i in torch.cat(parts)) == "é雪\n" * 400


def test_abc_notation(tmp_path):
    first = "X:1\nT:Café\nM:4/4\nL:1/4\nK:D\nF ^G G-G | G [CE] {a}z | (3ABc A>B [K:C] F|]\n"
    content = "\ufeff" + first + "\nA bad cafe\n\nX:2\nK:F\nB % no L: line, so eighths"
    third = Fraction(2, 3)
    pitches = [66, 68, 68, 67, 64, melody.REST, 69, 71, 73, 69, 71, 65]
    lengths = [1, 1, 2, 1, 1, 1, third, third, third, 1.5, 0.5, 1]
    tunes = melody.read_tunes(saved(tmp_path / "data", content.replace("\n", "\r\n")))
    assert list(tunes) == [tuple(zip(pitches, lengths, strict=True)), ((70, 0.5),)]


def test_abc_tunes_with_no_empty_line_and_the_files_own_note_length(tmp_path):
    content = "L:1/4\n\nX:1\nK:C\nAB\nX:2\nL:1/8\nK:C\nC\n"
    tunes = melody.read_tunes(saved(tmp_path / "data", content))
    assert list(tunes) == [((69, 1), (71, 1)), ((60, 0.5),)]


@pytest.mark.parametrize("form", ["WAVEX PCM_16", "WAVEX PCM_24", "WAV FLOAT", "FLAC PCM_16"])
def test_audio_formats(form, tmp_path):
    container, subtype = form.split()
    soundfile.write(tmp_path / "data", [0.25] * 600, 16000, subtype, format=container)
    assert streaming.read_wav(tmp_path / "data").tolist() == [0.25] * 600


@pytest.mark.parametrize("size", [0xFFFFFFFF, 0x7FFFF000], ids=["ffmpeg", "sox"])
def test_wav_file_written_to_a_pipe_has_no_sizes(size, tmp_path):
    content = bytearray(wav_bytes(torch.full([600], 8192)))
    content[4:8] = content[40:44] = size.to_bytes(4, "little")
    assert streaming.read_wav(saved(tmp_path / "data", content)).tolist() == [0.25] * 600


def test_channels_are_averaged(tmp_path):
    stereo = wav_bytes(torch.tensor([16384, -8192]).repeat(600), channels=2)
    assert streaming.read_wav(saved(tmp_path / "data", stereo)).tolist() == [0.125] * 600


@pytest.mark.slow
def test_fashion_mnist():
    directory = Path("/usr/share/datasets/fashion-mnist")
    if not directory.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    paths = [directory / "t10k-images-idx3-ubyte.gz", directory / "t10k-labels-idx1-ubyte.gz"]
    pixels, labels = images.load(paths)
    assert pixels.shape == (10000, 28, 28) and labels.bincount().tolist() == [1000] * 10
