"""The finetune recipe on data as it is published: kinds of files, layouts of rows, folders and names on the Hub."""

import csv
import gzip
import hashlib
import json
import lzma
import os
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import datasets
import huggingface_hub
import pyarrow.feather
import pyarrow.parquet
import pytest
import yaml

from onward import OnwardWarning, UsageError
from onward.recipes.finetune import finetune
from onward.recipes.finetune.files import DataFiles, Problems
from onward.recipes.finetune.rows import read_rows
from onward.recipes.finetune.sources import Source, files_of
from tests.support.cli import cli  # noqa: F401
from tests.support.language_models import chat, learned, marked, shouts, write_rows


def rows_in(path, **columns):
    problems = Problems(DataFiles(str(path), files_of([Source(path)], "train", columns), columns))
    rows = list(read_rows(problems))
    problems.raise_if_any()
    return rows


def write_table(path, rows, encoding="utf-8", **dialect):
    with path.open("w", encoding=encoding, newline="") as file:
        table = csv.DictWriter(file, list(rows[0]), **dialect)
        table.writeheader()
        table.writerows(rows)


def as_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


WRITERS = {
    "rows.jsonl.gz": lambda path, rows: path.write_bytes(gzip.compress(as_jsonl(rows))),
    "rows.json.xz": lambda path, rows: path.write_bytes(lzma.compress(json.dumps(rows, indent=1).encode("utf-16"))),
    "wrapped.json": lambda path, rows: path.write_text(json.dumps({"version": 1, "data": rows}, indent=1)),
    "rows.csv": write_table,
    "excel.CSV": lambda path, rows: write_table(path, rows, "cp1252", delimiter=";"),
    "rows.tsv": lambda path, rows: write_table(path, rows, "utf-8-sig", delimiter="\t"),
    "rows.parquet": lambda path, rows: pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path),
    "saved": lambda path, rows: datasets.Dataset.from_list(rows).save_to_disk(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_kind_of_file_gives_the_text_as_it_was_written(tmp_path, name):
    texts = ["NA", "007", "1.0", "2024-01-01", "null", " olé ", 'a, "b";\n\tc', "x" * 200_000]
    WRITERS[name](tmp_path / name, [{"prompt": text, "completion": text} for text in texts])
    assert [(row.prompt, row.completion) for row in rows_in(tmp_path / name)] == [(text, text) for text in texts]


def test_prompts_may_come_through_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, b"fig\n\nyam\n")
    os.close(writer)
    problems = Problems(DataFiles("pipe", (Path(f"/dev/fd/{reader}"),)))
    with open(reader):
        assert [row.text for row in read_rows(problems, answered=False)] == ["fig", "yam"]


def call_of(arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


def calling(arguments):
    return {"messages": [*chat("q"), {"role": "assistant", "content": "", "tool_calls": [call_of(arguments)]}]}


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.parquet", "with json.parquet"])
def test_the_arguments_of_calls_keep_their_own_shapes(tmp_path, name):
    shapes = [{"day": "2024-01-01", "n": 1}, {"city": {"name": "NA"}}]
    if name != "rows.parquet":  # whose one type for each key has lost these when it was written
        shapes.append({"n": 2.5, "day": None, "big": 2**60 + 1})
    rows = [calling(arguments) for arguments in shapes]
    if name in WRITERS:
        WRITERS[name](tmp_path / name, rows)
    else:
        features = datasets.Features(messages=datasets.List(datasets.Json()))
        datasets.Dataset.from_list(rows, features).to_parquet(tmp_path / name)
    assert json.dumps([{"messages": row.messages} for row in rows_in(tmp_path / name)]) == json.dumps(rows)


def said(*turns):
    return [{"from": speaker, "value": text} for speaker, text in zip(turns[::2], turns[1::2], strict=True)]


def in_parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SYSTEM, TOOL = {"role": "system", "content": "S"}, {"type": "function", "function": {"name": "f"}}
CALLED = [*calling({"a": 1})["messages"], {"role": "tool", "content": "r"}, {"role": "assistant", "content": "a"}]


@pytest.mark.parametrize(
    ("row", "columns", "messages"),
    [
        ({"instruction": "q", "input": "", "output": "a", "text": "### q ### a"}, {}, chat("q", "a")),
        ({"instruction": "q", "context": "c", "response": "a"}, {}, chat("q\n\nc", "a")),
        ({"instruction": "q", "output": "a", "system": "S", "history": [["p", "b"]]}, {}, [SYSTEM, *chat(*"pbqa")]),
        ({"conversations": said("system", "S", "human", "q", "gpt", "a")}, {}, [SYSTEM, *chat("q", "a")]),
        ({"messages": chat(in_parts("q", "r"), in_parts("a"))}, {}, chat("qr", "a")),
        ({"messages": json.dumps(chat("q", "a")), "chosen": "a", "rejected": "b"}, {}, chat("q", "a")),
        ({"messages": CALLED, "tools": json.dumps([TOOL])}, {}, CALLED),
        ({"Q": "q", "A": "a", "text": "t", "messages": []}, {"instruction": "Q", "output": "A"}, chat("q", "a")),
        ({"prompt": "q", "response": "a"}, {"instruction": "prompt"}, chat("q", "a")),
        ({"prompt": "q", "chosen": chat("q", "a"), "rejected": []}, {"messages": "chosen"}, chat("q", "a")),
    ],
)
def test_a_published_layout_is_read_as_a_chat(tmp_path, row, columns, messages):
    (found,) = rows_in(write_rows(tmp_path / "rows.jsonl", [row]), **columns)
    assert (found.messages, found.tools) == (messages, [TOOL] if "tools" in row else None)


def test_a_text_stays_one_beside_columns_that_are_named_as_those_of_a_chat(tmp_path):
    row = {"text": "t", "conversation": "id-7", "functions": ["main"], "instruction": "i", "chosen": 1, "rejected": 0}
    assert [row.text for row in rows_in(write_rows(tmp_path / "rows.jsonl", [row]))] == ["t"]


def labelled(prompts, answers, labels, name="label"):
    return [{"prompt": p, "completion": a, name: label} for p, a, label in zip(prompts, answers, labels, strict=True)]


BOOLEANS, NUMBERS = [True, False] * 2, [1, 0] * 2


@pytest.mark.parametrize("name", ["rows.jsonl.gz", "rows.csv"])
@pytest.mark.parametrize(
    ("rows", "columns", "answers"),
    [
        (labelled("ppqq", "abcd", BOOLEANS), {}, "ac"),  # unpaired preferences
        (labelled("pqrs", "abcd", NUMBERS, "kto_tag"), {}, "ac"),
        (labelled("pqrs", "abcd", BOOLEANS), {"kto_tag": "label"}, "ac"),
        (labelled("pqrs", "abcd", NUMBERS, "liked"), {"kto_tag": "liked"}, "ac"),
        (labelled("pqrs", "ynyn", BOOLEANS), {}, "ynyn"),
        (labelled("pqrs", "abcd", NUMBERS), {}, "abcd"),
        (labelled("pqrs", "abcd", ["true", "false", "mixed", "false"]), {}, "abcd"),
        (labelled("ppqq", "abcd", BOOLEANS), {"label": None}, "abcd"),
        (labelled("pqrs", "abcd", BOOLEANS), {}, None),
        (labelled("pppp", "abcd", BOOLEANS), {}, None),  # "Write a review", with its sentiment
        (labelled("pqrs", "anbn", BOOLEANS), {}, None),
        (labelled("ppqq", "abcd", NUMBERS), {}, None),
    ],
)
def test_a_label_costs_a_row_only_where_it_marks_a_bad_answer(tmp_path, name, rows, columns, answers):
    WRITERS[name](tmp_path / name, rows)
    if answers:
        assert "".join(row.completion for row in rows_in(tmp_path / name, **columns)) == answers
    else:
        with pytest.raises(UsageError, match=r"{label: null}.*{kto_tag: label}"):
            rows_in(tmp_path / name, **columns)


def test_an_unclear_label_is_no_bad_row_to_skip_and_its_cure_is_stored(cli, gpt2, tmp_path):  # noqa: F811
    write_rows(tmp_path / "rows.jsonl", [row | {"label": bool(number % 2)} for number, row in enumerate(shouts())])
    train = ["train", "finetune", "--model", gpt2, "--data", "rows.jsonl", "--new-tokens", 1, "--run-dir", "run"]
    cli(*train, "--skip-bad-rows").refused("{label: null}")
    assert "training on 7 rows" in cli(*train, "--columns", "{label: null}").err
    assert "Shout" in cli("samples", "run", "--step", 1, "--show").out


def test_sharegpt_has_its_own_way_to_call_tools_and_to_leave_out_an_answer(tmp_path):
    turns = said("human", "q", "function_call", '{"name": "f", "arguments": {"a": 1}}', "observation", "r", "gpt", "a")
    turns[-1]["loss"] = False
    (row,) = rows_in(write_rows(tmp_path / "rows.jsonl", [{"conversations": turns, "tools": '[{"name": "f"}]'}]))
    assert [message["role"] for message in row.messages] == ["user", "assistant", "tool", "assistant"]
    assert row.messages[1]["tool_calls"][0]["function"] == {"name": "f", "arguments": {"a": 1}}
    assert (row.tools, row.answers()) == ([TOOL], [1])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"prompt": "q", "chosen": "a", "rejected": "b"}', '"DPO" in docs/transformers.md'),
        ("a.jsonl", json.dumps({"messages": chat([{"type": "image"}], "a")}), "line 1: .* of the type 'image'"),
        (
            "a.csv",
            'Title\nPrompt,Completion\n"a\nb",c\nd,e,f\ng,"h',
            "2 problems.*\n.*line 5: .*more cells.*\n.*line 6",
        ),
        ("a.csv", "text,text\na,b", "names a column twice"),
        ("a.parquet", "PAR1", "cannot read .* as Parquet"),
        ("a.jsonl.gz", '{"text": "a"}', "cannot read .*Not a gzipped file"),
    ],
)
def test_what_cannot_be_read_says_why(tmp_path, name, content, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(UsageError, match=message):
        rows_in(tmp_path / name)


def test_the_bad_rows_of_all_files_are_listed_or_left_out_at_every_start(gpt2, tmp_path, run_dir):
    write_rows(tmp_path / "a.jsonl", [{"text": "ok"}, {"text": ""}, {"prompt": "?", "completion": "x" * 96}])
    WRITERS["rows.parquet"](tmp_path / "b.parquet", [{"text": "so"}, {"text": None}])
    data = [tmp_path / "a.jsonl", tmp_path / "b.parquet"]
    with pytest.raises(
        UsageError, match=r"(?s)a.jsonl, line 2: .*a.jsonl, line 3: .*b.parquet, row 2: .*skip_bad_rows"
    ):
        finetune(gpt2, data)
    for length in (None, 96):  # a resumed run is given the stored length
        with pytest.warns(OnwardWarning, match="3 of the rows are bad and left out, the first at .*a.jsonl, line 2"):
            trainer = finetune(gpt2, data, val_data=data, skip_bad_rows=True, length=length, chat=False, new_tokens=1)
            trainer.fit(run_dir, progress=False)
        assert marked(trainer, trainer.data()) == ["o{k<end>}", "s{o<end>}"]


def test_a_folder_gives_each_setting_its_split(gpt2, tmp_path):
    (folder := tmp_path / "set [1]").mkdir()
    for name, text in {"train-0": "aa", "train-1": "bb", "dev": "cc", "test": "dd"}.items():
        write_rows(folder / f"{name}.jsonl", [{"text": text}])
    (folder / "LICENSE.txt").write_text("Free")
    trainer = finetune(gpt2, folder, val_data=folder, test_data=folder)
    found = [marked(trainer, data()) for data in (trainer.data, trainer.validations[0].data, trainer.test)]
    assert found == [["a{a<end>}", "b{b<end>}"], ["c{c<end>}"], ["d{d<end>}"]]
    assert [row.text for row in rows_in(f"{folder}:test")] == ["dd"]
    assert [row.text for row in rows_in(tmp_path / "*" / "t*.jsonl")] == ["dd", "aa", "bb"]
    with pytest.raises(UsageError, match="has no split sft, but train, validation, test"):
        rows_in(f"{folder}:sft")
    write_rows(folder / "counts.json", [{"rows": 4}])
    assert len(rows_in(folder)) == 2
    write_rows(folder / "more.jsonl", [{"text": "ee"}])
    with pytest.raises(UsageError, match=r"more.jsonl is named after no split.*:train"):
        rows_in(folder)
    assert len(rows_in(f"{folder}:train")) == 2


ROW, MORE = '{"text": "row"}', '{"text": "more"}'
LISTING = '---\nconfigs: [{config_name: default, data_files: "a.*"}]\n---\n'


@pytest.mark.parametrize(
    ("files", "texts"),
    [
        ({"a.jsonl": ROW, "README.txt": "Hi", "LICENSE-MIT.txt": "Free", "empty.txt": ""}, ["row"]),
        ({"a.txt": "story", "license_2.txt": "law", "Readme.txt": "Hi", "licence.txt": "Free"}, ["story", "law"]),
        ({"a.jsonl": ROW, "b.txt": MORE}, ["row", "more"]),
        ({"a.jsonl": ROW, "a.txt": "story", "README.md": LISTING}, ["row", "story"]),
        ({"train.txt": "story", "test.jsonl": ROW}, ["story"]),
        ({"a.arrow": None, "b.jsonl": MORE}, ["row", "more"]),
        ({"a.jsonl": ROW, "b.txt": "story"}, "b.txt is plain text beside files of rows.*glob"),
        ({"train.jsonl": ROW, "train_ids.txt": "7"}, "train_ids.txt is plain text beside files of rows.*glob"),
        ({"train.jsonl": ROW, "b.txt": "story"}, "b.txt is named after no split"),
    ],
)
def test_no_data_in_a_folder_is_passed_over(tmp_path, files, texts):
    for name, content in files.items():
        if content is None:
            pyarrow.feather.write_feather(pyarrow.Table.from_pylist([json.loads(ROW)]), tmp_path / name)
        else:
            (tmp_path / name).write_text(content)
    if isinstance(texts, list):
        assert [row.text for row in rows_in(tmp_path)] == texts
    else:
        with pytest.raises(UsageError, match=texts):
            rows_in(tmp_path)


def test_local_data_and_mistyped_paths_reach_for_no_network(gpt2, tmp_path, monkeypatch):
    reached = []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *address, **_: reached.append(address) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address))
    Path("mine").mkdir()
    WRITERS["rows.parquet"](Path("mine/rows.parquet"), [{"text": "ab"}])
    assert learned(gpt2, "mine") == ["a{b<end>}"]
    for typed in ("chats", "mine/chats", "data/chats", "other/chats.jsonl.gz", "./other/chats", "a/b/c", "a/*"):
        with pytest.raises(UsageError, match=r"No such file|no file matches"):
            finetune(gpt2, typed)
    assert reached == []


CARD = {
    "configs": [
        {
            "config_name": "main",
            "data_files": [{"split": name, "path": f"main/{name}-*"} for name in ("train", "test")],
        },
        {"config_name": "other", "data_files": "other/*"},
    ]
}
ON_THE_HUB = {
    "README.md": f"---\n{yaml.safe_dump(CARD)}---\n".encode(),
    "main/train-0.jsonl": as_jsonl({"Q": row["prompt"], "A": row["completion"]} for row in shouts()),
    "main/test-0.jsonl": as_jsonl([{"Q": "q", "A": "a"}]),
    "other/rows.jsonl": as_jsonl([{"text": "other"}]),
}


@pytest.fixture
def hub(monkeypatch, tmp_path):
    """Serves the data set owner/name on loopback, and gives the list of the files that were fetched."""
    commit, fetched = "1" * 40, []
    digests = {name: hashlib.sha1(content).hexdigest() for name, content in ON_THE_HUB.items()}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.partition(f"/resolve/{commit}/")[2]
            tree = [
                {"type": "file", "path": key, "size": len(ON_THE_HUB[key]), "oid": oid} for key, oid in digests.items()
            ]
            facts = tree if "/tree/" in self.path else {"id": "owner/name", "sha": commit}
            body = ON_THE_HUB[name] if name else json.dumps(facts).encode()
            self.send_response(200 if "/owner/name/" in self.path else 404)
            for header in {"Content-Length": len(body), "ETag": digests.get(name, ""), "X-Repo-Commit": commit}.items():
                self.send_header(*header)
            self.end_headers()
            if self.command == "GET":
                fetched.extend(filter(None, [name]))
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        template = endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        settings = {"ENDPOINT": endpoint, "HUGGINGFACE_CO_URL_TEMPLATE": template, "HF_HUB_CACHE": tmp_path / "hub"}
        for name, value in (settings | {"HF_HUB_OFFLINE": False, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield fetched
        server.shutdown()


def test_a_name_on_the_hub_fetches_its_split_and_then_works_offline(cli, hub, gpt2, monkeypatch):  # noqa: F811
    train = ["train", "finetune", "--model", gpt2, "--new-tokens", 1, "--run-dir", "run"]
    cli(*train, "--data", "owner/name").refused("has the subsets main, other")
    cli(*train, "--data", "owner/nothing").refused("cannot get owner/nothing from the Hugging Face Hub")
    train += ["--data", "owner/name:main", "--columns", "{prompt: Q, completion: A}"]
    assert "training on 7 rows" in cli(*train).err
    assert hub == ["README.md", "main/train-0.jsonl"]
    assert yaml.safe_load(Path("run/config.yaml").read_text())["data"] == "hf://datasets/owner/name:main"
    assert cli("test", "run", "--data", "owner/name:main").json()["split"] == "test"
    assert hub[2:] == ["main/test-0.jsonl"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="every row of"):  # it has no split to validate on
        finetune(gpt2, "owner/name:main:test", val_data="owner/name:main:test", columns={"text": "Q"}).data()
    assert "Shout" in cli("samples", "run", "--step", 1, "--show").out


def test_a_list_and_a_glob_are_stored_so_that_they_hold_in_any_directory(cli, gpt2, tmp_path):  # noqa: F811
    for name, rows in {"a1": shouts()[:3], "a2": shouts()[3:5], "b": shouts()[5:]}.items():
        write_rows(tmp_path / f"{name}.jsonl", rows)
    outcome = cli("train", "finetune", "--model", gpt2, "--data", "[a*.jsonl, b.jsonl]", "--new-tokens", 1)
    assert "training on 7 rows" in outcome.err
    stored = yaml.safe_load(Path("runs/finetune/config.yaml").read_text())
    assert stored["data"] == [str(tmp_path / "a*.jsonl"), str(tmp_path / "b.jsonl")]
