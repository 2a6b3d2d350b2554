"""What the command line makes of files and flags, good and bad."""

import json
import random
from pathlib import Path

import pytest
import torch

from tests.support import classifier, folder_content
from tests.support.cli import Augment, Colour, cli, kinds, named, nested, received, small  # noqa: F401

# ruff: noqa: F811

KINDS, NESTED, SMALL = named(kinds), named(nested), named(small)


def arguments_of(cli, *flags, config=None):
    """What the recipe receives. It must receive the same from the config that the run has stored."""
    if config is not None:
        Path("config").write_bytes(config if isinstance(config, bytes) else config.encode())
        flags = ("--config", "config", *flags)
    run_dir = f"run{len(list(Path().glob('run*')))}"
    outcome = cli("train", KINDS, "--run-dir", run_dir, *flags)
    assert outcome.status == 0, outcome.err
    first = dict(received)
    outcome = cli("resume", run_dir)
    assert outcome.status == 0, outcome.err
    assert repr(received) == repr(first)
    return first


@pytest.mark.parametrize("spelling", ["1e-3", "1.0e-3", "0.001", "1E-3", "1e-03"])
def test_a_float_is_the_same_however_it_is_written(cli, spelling):
    for flags, config in (
        (["--lr", spelling, "--betas", f"[{spelling}, 1]", "--extra", f"{{a: [{spelling}]}}"], None),
        ([], f"lr: {spelling}\nbetas: [{spelling}, 1]\nextra: {{a: [{spelling}]}}"),
        ([], f'{{\n\t"lr": {spelling}, "betas": [{spelling}, 1], "extra": {{"a": [{spelling}]}}}}'),
    ):
        found = arguments_of(cli, *flags, config=config)
        assert (found["lr"], found["betas"], found["extra"]) == (0.001, (0.001, 1.0), {"a": [0.001]})


@pytest.mark.parametrize("text", ["007", "no", "true", "1e3", "1.10", "12", "12:30", "2024-01-02", "0x1F", ".inf"])
def test_text_stays_text(cli, text):
    flags = ["--name", text, "--note", text, "--names", f"[{text}]", "--augment.kind", text, "--data", text]
    config = f"name: {text}\nnote: {text}\nnames:\n- {text}\naugment:\n  kind: {text}\ndata: {text}"
    for found in (arguments_of(cli, *flags), arguments_of(cli, config=config)):
        assert (found["name"], found["note"], found["names"], found["augment"].kind) == (text, text, [text], text)
        assert found["data"] == Path.cwd() / text


def test_any_text_comes_through_a_flag_a_file_and_the_stored_config(cli):
    generator = random.Random(0)
    drawn = ["".join(generator.choices("ab1e.-_ :#[]{},'\"\\\n\t%*&!~é😀", k=4)) for _ in range(12)]
    for text in ["", " ", "~", "-", "-x", "#fff", "a: b", "[a]", "{}", "Null", "${HOME}", *drawn]:
        config = json.dumps({"names": [text], "augment": {"kind": text}})
        found = arguments_of(cli, f"--name={text}", f"--note={text}", config=config)
        assert (found["name"], found["note"], found["names"], found["augment"].kind) == (text, text, [text], text)


def test_a_list_as_long_as_a_vocabulary(cli):
    words = [f"w{number}" for number in range(10_000)]
    assert arguments_of(cli, config=json.dumps({"names": words}))["names"] == words


def test_other_types(cli):
    found = arguments_of(cli, "--flip", "--count", "010", "--lr", "-inf", "--size", 1, "--colour", "blue")
    assert (found["flip"], found["count"], found["lr"]) == (True, 10, -float("inf"))
    assert (found["size"], found["colour"], found["scale"](2)) == ("1", Colour.blue, 4)
    assert repr(arguments_of(cli, "--count", "1e5")["count"]) == "100000"
    config = "flip: yes\nlr: 2\nnote: x\naugment: {noise: 0.5}\nextra: {a: no, b: true, c: 3}\nscale: math.sqrt"
    found = arguments_of(cli, "--note", "null", "--name", "null", config=config)
    assert (found["flip"], repr(found["lr"]), found["note"], found["name"]) == (True, "2.0", None, "null")
    assert (found["augment"], found["extra"], found["scale"](9)) == (Augment(0.5), {"a": "no", "b": True, "c": 3}, 3)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["# é\nname: café\ncount: 3\n", '{\n"name": "café",\n"count": 3\n}\n'])
def test_files_as_windows_saves_them(cli, text, encoding):
    Path("mes réglages.cfg").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    config = cli("train", KINDS, "--config", "mes réglages.cfg", "--print-config").yaml()
    assert (config["name"], config["count"]) == ("café", 3)


def test_empty_files_aliases_and_merges_are_fine(cli):
    assert arguments_of(cli, config="# nothing\n")["count"] == 1
    found = arguments_of(cli, config="---\ncount: &n 4\nextra: {a: &a {x: *n, y: 1}, b: {<<: *a, y: 2}}\n...\n")
    assert found["extra"] == {"a": {"x": 4, "y": 1}, "b": {"x": 4, "y": 2}}


def bomb(item):
    return "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {item.replace('N', str(n))}\n" for n in range(25))


BAD_FILES = {
    "unknown key": ("cuont: 3", "bad.yaml", "did you mean 'count'?"),
    "unknown field": ("augment: {nois: 1}", "did you mean 'augment.noise'?"),
    "option as key": ("run_dir: x", "'run_dir' is not among"),
    "repeated key": ("count: 1\nlr: 1\ncount: 2", "line 3", "'count' is given twice"),
    "repeated inner key": ("extra:\n  a: 1\n  'a': 2", "line 3", "'a' is given twice"),
    "repeated JSON key": ('{"count": 1, "count": 2}', "'count' is given twice"),
    "repeated dotted key": ("augment.noise: 1\naugment: {noise: 2}", "'augment.noise' is given twice"),
    "text for int": ("count: many", "count in bad.yaml must be a whole number, not 'many'"),
    "float for int": ("count: 2.5", "must be a whole number"),
    "bool for float": ("lr: true", "must be a number"),
    "decimal comma": ("lr: 0,001", "must be a number, not '0,001'"),
    "time for int": ("count: 1:30", "must be a whole number"),
    "list for text": ("name: [a]", "must be text"),
    "no value": ("count:", "needs a value"),
    "no group": ("augment: 3", "is a group"),
    "short tuple": ("betas: [1]", "betas", "2 elements"),
    "wrong choice": ("colour: green", "red", "blue"),
    "empty": ("\n", "is empty"),
    "a list": ("- 1", "must map names to values"),
    "no space": ("count:3", "must map names to values"),
    "syntax": ("count: 1\nname: [a\nlr: 1", "line 3 ('lr: 1')"),
    "two documents": ("count: 1\n---\ncount: 2", "second document"),
    "python tag": ("name: !!python/name:math.pi", "the tag !!python/name"),
    "latin-1": (b"count: 1\nname: caf\xe9", "bad.yaml", "UTF-8"),
    "latin-1 of an odd length": (b"count: 1\nname: caf\xe9e", "bad.yaml", "UTF-8"),
    "binary": (b"count: 1\x01", "bad.yaml", "character"),
    "deep JSON": ("[" * 500_000, "nested"),
    "deep valid JSON": ('{"a":' * 40 + "1" + "}" * 40, "nested"),
    "deep YAML": ("extra: " + "[" * 500_000, "nest"),
    "deep blocks": ("- " * 400_000, "nested"),
    "deep in quotes": (f"count: '{'- ' * 400_000}'", "whole number"),
    "deep in inner quotes": (f"betas: [1, '{'- ' * 400_000}']", "betas"),
    "deep by aliases": (bomb("[[*aN]]"), "nested"),
    "alias bomb": (bomb("[*aN, *aN, *aN, *aN]"), "aliases"),
    "alias loop": ("extra: &a {b: *a}", "alias *a"),
    "merge bomb": (bomb("{<<: [*aN, *aN], l: *aN, r: *aN}"), "aliases"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_config_is_refused(cli, case):
    content, *words = BAD_FILES[case]
    Path("bad.yaml").write_bytes(content if isinstance(content, bytes) else content.encode())
    cli("train", KINDS, "--config", "bad.yaml").refused(*words)
    assert not Path("runs").exists()


def test_a_long_list_is_no_reason_to_refuse_a_config(cli):
    names = [f"name{number:020}" for number in range(100_001)]
    Path("long.json").write_text(json.dumps({"names": names}))
    assert cli("train", KINDS, "--config", "long.json").status == 0
    assert received["names"] == names


def test_a_file_that_is_far_too_large_for_a_config_is_not_read(cli):
    with open("model.pt", "wb") as file:
        file.truncate(65 << 20)
    cli("train", KINDS, "--config", "model.pt").refused("larger than 64 MiB")


def test_a_json_file_is_judged_as_json(cli):
    Path("bad.json").write_text('{\n// faster\n"lr": 1}')
    cli("train", KINDS, "--config", "bad.json").refused("line 2 ('// faster'): this is not valid JSON")


BAD_COMMANDS = [
    ("train", "name a recipe"),
    ("train digit", "did you mean 'digits'"),
    ("train absent.py:job", "absent.py does not exist"),
    ("train absent.py", "absent.py:FUNCTION"),
    ("train absent.module:job", "'absent.module' is not found"),
    ("train ./a/b:job", "neither a module"),
    ("train tests.support.cli:smal", "did you mean 'small'?"),
    (f"train {SMALL} extra", "unrecognized arguments: extra"),
    (f"train {SMALL} --epoch 3", "did you mean 'epochs'?"),
    (f"train {SMALL} --lr.x 3", "'lr.x' is not among"),
    (f"train {SMALL} --lr", "--lr needs a value"),
    (f"train {SMALL} --lr 1 --lr 2", "--lr is given twice"),
    (f"train {SMALL} --batch-size 1 --batch_size=2", "--batch-size is given twice"),
    (f"train {SMALL} --run-dir a --run_dir b", "--run-dir is given twice"),
    (f"train {SMALL} --run-dir=", "name is empty"),
    (f"train {SMALL} --epochs two", "--epochs must be a whole number, not 'two'"),
    (f"train {SMALL} --epochs null", "--epochs needs a value"),
    (f"train {SMALL} --seed -1", "seed must be"),
    (f"train {SMALL} --seed {2**64}", "seed must be"),
    (f"train {SMALL} --every 3eons", "3eons"),
    (f"train {SMALL} --monitor lss", "lss"),
    (f"train {SMALL} --monitor dev_loss", "not among", "accuracy"),
    (f"train {SMALL} --config absent.yaml", "absent.yaml: No such file"),
    (f"train {SMALL} --config .", "Is a directory"),
    (f"train {SMALL} --start-from absent", "no run in absent"),
    (f"train {KINDS} --betas 0.8,0.9", "--betas must be a list in square brackets"),
    (f"train {KINDS} --names a", "--names must be a list in square brackets"),
    (
        f"train {NESTED} --model {{'class_path':'tests.support.cli.Net','width':3}}",
        "'width' stands beside",
        "init_args",
    ),
    ("check", "name a recipe"),
    (f"train {NESTED}", "needs the setting 'model'"),
    (f"train {NESTED} --model absent.Net", "--model", "absent"),
    (f"train {NESTED} --model onward.EMA", "--model", "subclass of Module"),
    (f"train {NESTED} --model torch.nn.Linear", "in_features"),
    (f"train {NESTED} --model tests.support.cli.Net --model.wdth 3", "wdth"),
    (f"train {NESTED} --model tests.support.cli.Net --model.width x", "width", "int"),
    (f"train {NESTED} --model tests.support.cli.Net --hooks+ EMA --hooks.decay 2", "decay must be"),
    (f"train {NESTED} --model tests.support.cli.Net --hooks+ EarlyStop", "patience"),
    (f"train {NESTED} --model tests.support.cli.Net --schedule Cosine --schedule.end soon", "soon"),
    (f"train {NESTED} --schedule Warmup", "--schedule: Problem with given class_path", "required: end\n"),
    ("resume", "name a run folder"),
    ("resume absent", "no run in absent"),
    ("test absent", "no run in absent"),
]


@pytest.mark.parametrize("case", BAD_COMMANDS, ids=[case[0] for case in BAD_COMMANDS])
def test_a_bad_command_is_refused(cli, tmp_path, case):
    cli(*case[0].split()).refused(*case[1:])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("def job(checkpoint: str = 'a'): ...", "'checkpoint' of job has a name that the command line needs"),
        ("def job(recipe: str = 'a'): ...", "'recipe'"),
        ("def job(help: int = 1): ...", "'help'"),
        ("def job(size, /): ...", "positional-only"),
        ("def job(size): ...", "needs the setting 'size'"),
        ("def job(): ...", "must return an onward.Trainer"),
        (
            "from tests import support\ndef job():\n t = support.walker('1 step'); t.derived['n'] = 1; return t",
            "derived value",
        ),
    ],
)
def test_a_bad_recipe_is_refused(cli, source, words):
    Path("bad.py").write_text(source)
    cli("train", "bad.py:job").refused(words)
    assert not Path("runs").exists()


def test_bad_input_changes_nothing_in_a_run(cli):
    cli("train", SMALL, "--run-dir", "run", "--epochs", 1)
    before = folder_content("run")
    for flags in ("--nope 1", "--epochs x", "--every soon", "--monitor dev_loss --accept-changes --epochs 2"):
        cli("resume", "run", *flags.split()).refused()
    cli("train", KINDS, "--run-dir", "run").refused("differs from this one", "recipe was")
    assert folder_content("run") == before


def test_other_folders_are_left_alone(cli):
    Path("photos").mkdir()
    Path("photos/cat.jpg").write_text("cat")
    classifier("1 step").fit("scripted", progress=False, config={"lr": 1})
    before = folder_content(".")
    cli("train", SMALL, "--run-dir", "photos").refused("photos is not a run folder", "cat.jpg")
    cli("train", SMALL, "--run-dir", "photos/cat.jpg").refused("is a file")
    cli("train", SMALL, "--run-dir", "photos/cat.jpg/run").refused("photos/cat.jpg/run")
    for command in ("resume", "test"):
        cli(command, "photos").refused("not a run folder")
        cli(command, "scripted").refused("names no recipe")
    assert folder_content(".") == before


def test_none_as_python_writes_it_clears_all_but_text(cli):
    found = arguments_of(cli, "--names", "None", "--note", "None", config="names: [a]\nextra: None\n")
    assert (found["names"], found["extra"], found["note"]) == (None, None, "None")


def placed(device: torch.device = torch.device("meta"), dtype: torch.dtype = torch.float32):  # noqa: B008
    received.update(device=device, dtype=dtype)
    return classifier("1 step")


def test_a_device_and_a_dtype_are_given_by_name(cli):
    recipe = f"{__name__}:placed"
    assert cli("train", recipe, "--print-config").yaml()["device"] == "meta"
    for command in (["train", recipe, "--device", "cuda:1", "--dtype", "bfloat16"], ["resume", "runs/placed"]):
        received.clear()
        assert cli(*command).status == 0
        assert received == {"device": torch.device("cuda", 1), "dtype": torch.bfloat16}
    cli("train", recipe, "--device", "gpu").refused("--device", "gpu")
    cli("train", recipe, "--dtype", "nn").refused("--dtype", "float32")
