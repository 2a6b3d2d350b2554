import json
import random
import string
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import onward
from onward import UsageError
from onward.base import secrets
from onward.base.secrets import MASK, masked, masked_settings
from onward.data.fingerprint import fingerprint
from tests.support import folder_content, walker
from tests.support.cli import cli, named, received  # noqa: F401
from tests.support.hidden_state import AfterStep

URL = "https://me:MADEUP-pw@data.invalid/5.wav?part=2&X-Amz-Signature=MADEUP-sig"

HARMLESS = """
    org/model@revision org/model@v1.0/config.json org/set@refs/convert/parquet org/model@main:weights.bin
    org/model@step:1000 git@host:repo git@host.org:22/repo image:tag@sha256:1521ab
    registry:5000/org/image:1.2@sha256:3306/x org/image@sha256:15210 me@mail.org mailto:me@mail.org user:me@mail.org
    Users/me@mail.org/runs /home/org/me@host:1521/x drive:data/me@mail.org/x C:\\Users\\me@mail.org/x lr:0.1@epoch:30
    loss:ce@step:1000 npm:pkg@1.2.3/dist ssh://git@host.org:22/repo val/recall@10 org/set@main:2024:train
    val/mAP@0.5:0.95
"""


@pytest.fixture(autouse=True)
def _none_seen(monkeypatch):
    monkeypatch.setattr(secrets, "_seen", set())


def leaks(folder):
    return [name for name, content in folder_content(folder).items() if b"MADEUP" in content]


def test_names_of_secrets():
    names = """
        token hf_token HF_TOKEN use_auth_token hubToken my_token password db.passwd db_pass api_key apiKey APIKEY
        wandb.key s3.secret aws_access_key_id aws_secret_access_key client_secret headers.Authorization
        credentials.user api_keys.openai model.init_args.private_key
        PGPASSWORD githubtoken redis_pass client_pass pw webhook_url basic_auth
    """
    assert [name for name in names.split() if masked_settings({name: "MADEUP-9x"}) != {name: MASK}] == []


def test_what_a_machine_has_issued_is_a_secret_under_any_key():
    draw = random.Random(0)
    forms = [(string.ascii_letters + string.digits, 20), (string.hexdigits[:16], 16), (string.ascii_lowercase, 24)]
    values = ["".join(draw.choices(letters, k=length)) for letters, length in forms for _ in range(100)]
    values += ["7Hq2xP9w", "Made-up!9", "550e8400-e29b-41d4-a716-446655440000"]
    assert [value for value in values if masked_settings({"s3.key": value}) != {"s3.key": MASK}] == []
    assert masked_settings({"my_token": values[-3:]}) == {"my_token": [MASK] * 3}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer", "Qwen/Qwen2.5-0.5B"),
        ("max_tokens", "2000000000"),
        ("eos_token", "endoftext"),
        ("think_token", "<|think|>"),
        ("special_tokens", ["Question1"]),
        ("token", True),
        ("hf_token", None),
        ("key", "input_ids"),
        ("s3_key", "shards/train-000123.tar"),
        ("label_key", "SalePrice"),
        *(("data_key", name) for name in ("ImageNet21k", "CIFAR100", "X_pca_50", "ViT-B-32", "/sets/Train_v2.tar")),
        ("initializer_token", "painting"),
        ("secret_length", "64bit"),
        ("data", "https://host:8080?skip=100&code=de&key=train&mail=a@b"),
        ("password_file", "/run/secrets/db"),
        ("low_pass", "butterworth"),
        ("data", "https://host:8080/set@v2?split=train&page=2"),
        ("data", "abfs://container@account/set"),
        ("command", "docker run -u 1000:1000 -e PWD=/home/me image python -u C:/train.py"),
        ("note", "give one of '--hf-token', '--store.url' or 'password', 'user1234'"),
        *(("source", text) for text in HARMLESS.split()),
        ("dsn", "db.invalid:1521/service"),
        ("prompt", "Basic arithmetic. The secret: practice; tokens=5"),
    ],
)
def test_what_is_no_secret(name, value):
    assert masked_settings({name: value}) == {name: value}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"403 for {URL} (twice)", "403 for https://#@data.invalid/5.wav?part=2&X-Amz-Signature=# (twice)"),
        ("postgresql://me:p@ss/w0rd@db:5432/x", "postgresql://#@db:5432/x"),
        ("me:pw@tcp(db:3306)/x?parseTime=true", "#@tcp(db:3306)/x?parseTime=true"),
        ("open --db=me:p@s/s:w@unix(/run/db.sock)/x failed", "open --db=#@unix(/run/db.sock)/x failed"),
        ("{'db': 'me:pw@/x'}", "{'db': '#@/x'}"),
        *((f"me:pw@{at}", f"#@{at}") for at in ("db:5432", "db:6000/x", "db.invalid/x", "localhost:99", "10.0.0.1/x")),
        *((f"me/pw@{at}", f"#@{at}") for at in ("db:1521/x", "db:1600:sid", "//db/x", "db.invalid:1600", "[::1]:1521")),
        ('sqlplus me/"p@ss"@(DESCRIPTION=(ADDRESS=(HOST=db)))', "sqlplus #@(DESCRIPTION=(ADDRESS=(HOST=db)))"),
        ("redis://:pw@db", "redis://#@db"),
        ("git+https://abc123@host/x.git", "git+https://#@host/x.git"),
        ("/data/postgresql:/me:pw@db/x", "/data/postgresql:/#@db/x"),
        ("retries exceeded with url: /a?sv=1&sig=ab%3D", "retries exceeded with url: /a?sv=1&sig=#"),
        ("host=db password=abc user=me", "host=db password=# user=me"),
        ("{'api_key': 'a b', 'lr': 1}", "{'api_key': '#', 'lr': 1}"),
        ('login(token="abcd")', 'login(token="#")'),
        ("train.py --hf-token abc12345 --lr 1", "train.py --hf-token # --lr 1"),
        ("curl -u me:pw https://host", "curl -u # https://host"),
        ("curl --user=me:pw --proxy-user 'me:p&w'", "curl --user=# --proxy-user '#'"),
        ("['curl', '-u', 'me:pw', '--token', 'abcd', 'x']", "['curl', '-u', '#', '--token', '#', 'x']"),
        ("jdbc:oracle:thin:me/pw@//db:1521/x", "jdbc:oracle:thin:#@//db:1521/x"),
        ("jdbc:sqlserver://db:1433;user=me;password=p@ss;a=1", "jdbc:sqlserver://db:1433;user=me;password=#;a=1"),
        ("jdbc:sqlserver://db;password={a;b};a=1", "jdbc:sqlserver://db;password=#;a=1"),
        ("Server=db;UID=me;PWD=abc;", "Server=db;UID=me;PWD=#;"),
        ("-----BEGIN PRIVATE KEY-----\nMADEUP+MADEUP/123\n-----END", "-----BEGIN PRIVATE KEY-----#-----END"),
        ("Authorization: Bearer abc.def.123", "Authorization: Bearer #"),
        ("Authorization: Token abc123def", "Authorization: Token #"),
        ("no such user hf_" + "a" * 34, "no such user #"),
    ],
)
def test_secrets_in_text(text, expected):
    assert masked(text) == masked(masked(text)) == expected.replace("#", MASK)


def test_secrets_in_keys_and_in_a_command_line():
    config = {"weights": {URL: 1}, "argv": ["--lr", "0.1", "--token", "MADEUP", "-u", "me:MADEUP"]}
    argv = ["--lr", "0.1", "--token", MASK, "-u", MASK]
    assert masked_settings(config) == {"weights": {masked(URL): 1}, "argv": argv}


def test_a_secret_of_the_environment_is_masked_in_errors_and_warnings(monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "MADEUP-1")
    assert str(UsageError("'MADEUP-1' is wrong")) == str(onward.OnwardWarning("'MADEUP-1' is wrong"))
    assert str(UsageError("'MADEUP-1' is wrong")) == f"'{MASK}' is wrong"


def config(number, host="db"):
    token = f"MADEUP-token{number}"
    return {"hub": {"token": token}, "data": f"pg://me:MADEUP-pw{number}@{host}/x", "mirrors": [f"https://h/{token}/a"]}


def test_secrets_may_be_rotated_and_the_rest_is_compared(run_dir):
    walker("2 steps").fit(run_dir, config=config(1), progress=False)
    assert walker("4 steps").fit(run_dir, config=config(2) | {"password": 1234}, progress=False).step == 4
    with pytest.raises(UsageError, match=f"data was 'pg://{MASK}@db/x' and is now 'pg://{MASK}@other/x'"):
        walker("6 steps").fit(run_dir, config=config(3, "other"), progress=False)
    walker("6 steps").fit(run_dir, config=config(3, "other"), progress=False, accept_changes=True)
    assert leaks(run_dir) == []


@pytest.mark.parametrize("form", ["me:{}@tcp({}:3306)/x", "me/{}@{}:1521/x", "me/{}@{}"])
@pytest.mark.parametrize("stored_bare", [False, True])
def test_connection_strings_without_a_scheme(form, stored_bare, run_dir, monkeypatch):
    def fit(steps, password, host="db"):
        def tell(trainer):
            trainer.event("refused", why=f"{password} is wrong")

        config = {"db": {"dsn": form.format(password, host)}}
        walker(f"{steps} steps", hooks=[AfterStep(tell)]).fit(run_dir, config=config, progress=False)

    with monkeypatch.context() as as_released:
        for module in ("base.describe", "core.settings", "runs.records") * stored_bare:
            as_released.setattr(f"onward.{module}.masked_settings", lambda settings, **_: settings)
        fit(2, "MADEUP-1")
    assert bool(leaks(run_dir)) == stored_bare
    fit(4, "MADEUP-1")
    fit(6, "MADEUP-2")
    assert [name for name in leaks(run_dir) if not (stored_bare and name.startswith("checkpoints/"))] == []
    with pytest.raises(UsageError, match=f"dsn was '{MASK}@.*db.* and is now '{MASK}@.*other"):
        fit(8, "MADEUP-2", "other")


def test_a_command_that_was_summed_with_its_password_is_still_the_same(run_dir, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py", "me:MADEUP-1@tcp(db)/x"])
    with monkeypatch.context() as as_released, torch.random.fork_rng(devices=[]):
        as_released.setattr("onward.core.identity.masked", str)
        torch.manual_seed(2_000_000)  # as from the clock
        walker("2 steps").fit(run_dir, progress=False)
    torch.manual_seed(3_000_000)
    assert walker("4 steps").fit(run_dir, progress=False).step == 4


@pytest.mark.parametrize("dsn", ["me:MADEUP-{}@tcp(db)/x", "me/MADEUP-{}@orcl"])
def test_a_dict_in_a_runs_state_keeps_the_secrets_of_each_start(dsn, run_dir):
    def train(number):
        notes = config(number) | {"mirrors": [], "next_token": "Cursor-0", "dsn": dsn.format(number)}
        with onward.Run(run_dir, {"model": torch.nn.Linear(1, 1), "notes": notes}, progress=False) as run:
            for _ in run.steps(2 * number):
                notes["next_token"] += "x"
        return notes

    train(1)
    assert train(2) == config(2) | {"mirrors": [], "next_token": "Cursor-0xxxx", "dsn": dsn.format(2)}
    assert leaks(run_dir) == []


def test_renewed_signatures_are_the_same_data():
    def marks(name, signature):
        return fingerprint([f"https://host/{name}{index}.wav?sig={signature}" for index in range(3)])

    assert marks("a", 1) == marks("a", 2) != marks("b", 1)


class Remote(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        if index == 2:
            raise OSError(f"403 for {URL} with the token MADEUP-token1")
        return torch.ones(1)


class Sent(onward.Writer):
    def __init__(self):
        self.all = []
        self.write = self.onward_describe = self.onward_timings = self.onward_outcome = self.all.append


def test_no_error_or_logged_text_takes_a_secret_anywhere(cli, capsys):  # noqa: F811
    def tell(trainer):
        trainer.event("fetched", url=URL, api_key="MADEUP-2")
        trainer.log("source", URL)
        if trainer.step == 3:
            trainer.stop(f"{URL} is gone")

    sent = Sent()
    options = {"config": config(1), "writers": [sent]}
    with pytest.raises(OSError, match="MADEUP"):  # the caller's own exception is as it was
        walker("1 epoch", DataLoader(Remote())).fit("runs/failed", **options)
    walker("1 epoch", onward.tolerant(DataLoader(Remote()), most=1), hooks=[AfterStep(tell)]).fit(
        "runs/left", **options
    )
    with pytest.raises(AttributeError):
        walker("1 epoch", [{"url": URL}], review=lambda model, batch, ctx: batch.x).fit("runs/batch", **options)
    printed = capsys.readouterr().err + cli("status", "runs").out
    assert cli("report", "runs", "--out", "report.html").status == 0
    for text in (printed, repr(sent.all), Path("runs/failed/failure/traceback.txt").read_text()):
        assert "data.invalid" in text and "MADEUP" not in text
    assert leaks(".") == []


def test_a_run_that_holds_secrets_resumes_and_passes_none_on(cli, monkeypatch):  # noqa: F811
    with monkeypatch.context() as as_released:
        for module in ("base.describe", "core.settings", "runs.records"):
            as_released.setattr(f"onward.{module}.masked_settings", lambda settings, **_: settings)
        assert cli("train", RECIPE, "--hf-token", "MADEUP-1", "--run-dir", "old").status == 0
    assert {"run.json", "config.yaml", "checkpoints/step-00000002/state.json"} < set(leaks("old"))
    assert cli("report", "old", "--out", "report.html").status == cli("fork", "old", "--run-dir", "fork").status == 0
    assert {name.partition("/")[0] for name in leaks(".")} == {"old"}
    for steps in (3, 4):
        assert cli("resume", "old", "--steps", steps).status == 0 and received["hf_token"] == "MADEUP-1"
    assert cli("train", RECIPE, "--hf-token", "MADEUP-2", "--run-dir", "old", "--steps", 5).status == 0
    assert {name.rpartition("/")[0] for name in leaks("old")} <= {f"checkpoints/step-0000000{step}" for step in (0, 2)}


@pytest.mark.parametrize("step", [3, 4])
def test_a_fork_masks_the_events_of_an_old_log(tmp_path, monkeypatch, step):
    def job():
        hooks = [AfterStep(lambda trainer: trainer.event("fetched", url=URL))]
        return walker("6 steps", hooks=hooks, save_every=2, keep="all")

    with monkeypatch.context() as as_released:
        as_released.setattr("onward.runs.records.masked_values", dict)
        job().fit(tmp_path / "old", progress=False)
    assert "metrics.jsonl" in leaks(tmp_path / "old")
    job().fit(tmp_path / "new", progress=False)
    job().fit(tmp_path / "fork", fork_from=tmp_path / "old", fork_step=step, progress=False)
    assert (tmp_path / "fork/metrics.jsonl").read_bytes() == (tmp_path / "new/metrics.jsonl").read_bytes()
    assert leaks(tmp_path / "fork") == []


def needs_token(steps: int = 2, hf_token: str | None = None, store: dict[str, str] | None = None, fail: bool = False):
    received.update(hf_token=hf_token, store=store)
    if fail:
        raise OSError(f"{hf_token} may not read {URL}")
    return walker(f"{steps} steps", test=[torch.ones(1)], validate=onward.Validate([torch.ones(1)]))


RECIPE = f"{__name__}:needs_token"


def test_a_rebuilt_run_asks_for_its_secrets(cli, monkeypatch):  # noqa: F811
    given = ["--hf-token", "MADEUP-1", "--store", json.dumps({"url": URL, "region": "eu"})]
    assert cli("train", RECIPE, *given, "--print-config").yaml()["hf_token"] == MASK
    assert cli("train", RECIPE, *given, "--run-dir", "run").status == 0
    cli("resume", "run", "--steps", 4).refused("--hf-token", "ONWARD_HF_TOKEN")
    cli("test", "run", "--hf-token", "MADEUP-2").refused("--store.url", "ONWARD_STORE_URL")
    monkeypatch.setenv("ONWARD_STORE_URL", URL)
    assert cli("resume", "run", "--steps", 4, "--hf-token", "MADEUP-2").status == 0
    assert received["hf_token"] == "MADEUP-2" and received["store"] == {"url": URL, "region": "eu"}
    tested = cli("test", "run", "--hf-token", "MADEUP-2", "--out", "scores")
    assert tested.json()["config"]["hf_token"] == MASK
    assert cli("fork", "run", "--step", 3, "--run-dir", "fork", "--hf-token", "MADEUP-3").status == 0
    monkeypatch.setenv("ONWARD_HF_TOKEN", "MADEUP-4")
    assert onward.load("run", "last").w == -4 and received["hf_token"] == "MADEUP-4"
    assert leaks(".") == []


def test_a_sweep_stores_none_and_goes_on_after_a_rotation(cli):  # noqa: F811
    for seeds in (1, 2):
        settings = {"hf_token": f"MADEUP-{seeds}", "store": {"url": URL}}
        rows = onward.sweep(RECIPE, "sweep", {"fail": [False, True]}, settings=settings, seeds=seeds, parallel=0)
    assert [row["state"] for row in rows] == ["finished"] * 2 + ["failed"] * 2
    assert rows[-1]["reason"].startswith(f"OSError: {MASK} may not read")
    assert leaks(".") == []


def test_a_sweep_over_secrets_is_refused_as_such(cli):  # noqa: F811
    with pytest.raises(UsageError, match="hf_token differ only in what is taken for a secret"):
        onward.sweep(RECIPE, "sweep", {"hf_token": ["MADEUP-1", "MADEUP-2"]}, parallel=0)


def test_the_commands_traceback_is_masked(cli, capsys, monkeypatch):  # noqa: F811
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    with pytest.raises(OSError) as raised:
        cli("train", RECIPE, "--hf-token", "MADEUP-1", "--fail")
    sys.excepthook(raised.type, raised.value, raised.tb)
    assert f"OSError: {MASK} may not read https://{MASK}@data.invalid" in capsys.readouterr().err
