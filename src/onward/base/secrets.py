"""Masks tokens, passwords and keys, in settings by their names and in any text by their form."""

import os
import re
from collections.abc import Collection, Iterator, Mapping
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from typing import Any, TypeGuard, TypeVar

T = TypeVar("T")

MASK = "<masked>"

_PASSWORDS = {"password", "passwd", "pwd", "passphrase", "passcode"}
_SURE = {*_PASSWORDS, "secret", "credential", "cred", "authorization", "authorisation", "cookie", "webhook"}
# What may stand before "token" or "key": words that make it a credential, and words that make it a part of the data.
_GRANTING = {
    *("api", "access", "auth", "oauth", "bearer", "refresh", "session", "security", "private", "secret", "signing"),
    *("encryption", "license", "licence", "account", "sas", "ssh", "hf", "hub", "huggingface", "github", "gitlab"),
    *("wandb", "mlflow", "comet", "neptune", "openai", "anthropic", "kaggle", "slack", "aws", "azure"),
}
_JOINED = re.compile(rf"({'|'.join(sorted(_GRANTING))}|db|client)(key|token|secret|pass|pw)|(\w)(password|passwd)")
_LOGINS = {"db", "database", "smtp", "ftp", "ssh", "proxy", "user", "admin", "redis", "mongo", "mysql", "pg", "client"}
_LOGIN_FLAGS = ("-u", "-U", "--user", "--proxy-user")  # curl's, which take "user:password"
_OF_DATA = {
    *("eos", "bos", "pad", "padding", "unk", "unknown", "sep", "separator", "cls", "mask", "special", "start", "end"),
    *("stop", "blank", "eot", "eod", "sos", "image", "audio", "video", "text", "label", "target", "input", "output"),
    *("prompt", "response", "sort", "metric", "monitor", "column", "split", "group", "public", "cache"),
}
# A name that ends in one of these tells about a secret, and holds none.
_ABOUT = {
    *("file", "path", "dir", "env", "var", "name", "type", "method", "mode", "field", "column", "url", "uri", "ids"),
    *("size", "length", "policy", "format", "dataset", "threshold"),
}

_CODE = re.compile(r"[\w.~+/=:!#$%^&@-]{8,}", re.ASCII)
_PLAIN_WORDS = r"[a-z]{1,19}\d{0,4}([_./-][a-z]{0,19}\d*)*"
# A name such as ImageNet21k or train/Split_2.tar. What a machine has issued changes case and digits more often.
_WORD = r"[A-Z]?[a-z]+|[A-Z]+|\d+"
_NAME = rf"(?!.*[^\W_]{{20}})(?![\da-fA-F-]{{12,}}$)[_./-]*+(?:(?:{_WORD}){{1,4}}+(?:[_./:-]++|$))++"
_IN_URL = re.compile(
    r"""(?<=://)(?:[^\s/@:'"]*:(?!\d+(?:[/?]|;\w+=))[^\s'"]{1,512}|(?:(?<=http://)|(?<=https://))[^\s/?@'"]{1,512})(?=@)"""
    r"""|(?<=\w:/)[^\s/@:'"]+:[^\s/'"]{1,512}(?=@)"""  # as a Path leaves a URL
    r"""|(?:(?<=oracle:thin:)|(?<=oracle:oci:))[^\s/@]{1,128}/\S{1,512}(?=@)"""  # JDBC's "user/password@host"
)
# Without a scheme, only the address tells a login from "org/model@revision", "image:tag@sha256:..." or an e-mail.
_HOST = r"(?:localhost|(?:[\w-]{1,63}\.){1,8}[a-z]{2,63}|\d{1,3}(?:\.\d{1,3}){3}|\[[\da-f:]{2,39}\])"
# A year is no port, but a data set's subset, as in "org/set@main:2024:train".
_PORT = r"(?:152[12]|1433|2484|3306|5432|6379|27017|(?!20[0-3]\d\b)\d{4,5}(?=[/:][a-z]))"
_SERVER = rf"(?:{_HOST}:\d{{2,5}}|[\w-]+:{_PORT})(?![\w.-]*\w)"
_IN_DSN = re.compile(
    r"(?<![\w./\\:$#-])(?!jdbc:)\w[\w.$#-]{0,127}(?:"
    r""":(?![/\\])[^\s'"]{1,256}(?=@(?:(?:tcp[46]?|unix|cloudsql[\w-]*)\(|(?:tcp|unix)?/))"""  # Go's for MySQL
    rf"""|:(?!\\)[^\s/'"]{{1,256}}(?=@(?:{_SERVER}|{_HOST}/))"""
    rf"""|/(?:[^\s/@'"]{{1,256}}|"[^"\n]{{1,256}}")(?=@(?:{_SERVER}|//|tcps?://|\(description)))""",  # Oracle's
    re.IGNORECASE,
)
# In a setting that is named for it, any address will do, such as Oracle's alias in "user/password@orcl".
_NAMES_A_DSN = re.compile(r"(?<![a-z])(dsn|conn(ect|ection)?[_-]?str(ing)?)$", re.IGNORECASE)
_LOGIN = re.compile(r"^\w[\w.$#-]*[:/](?![/\\])(?!.*://)(?<!jdbc:)\S+(?=@)")
_IN_QUERY = re.compile(r"""(?<=[?&])([\w.-]{1,64})=([^\s&#'")]+)""")
# All that signs a URL, with the times, which change along with the signature.
_SIGNING = re.compile(r"x-(amz|goog)-.*|.*(signature|accesskeyid|accessid)|sig|sk[ot]?id|sk[tesv]|expires|jwt")
_MAY_SIGN = {"st", "se", "policy", "key", "code"}  # unless the value is short, as in ?code=de
_FLAG = r"--[\w.-]{1,64}|-[uU]"
# A flag or a name, and what parts it from its value. A failed subprocess shows its command as a list.
_ASSIGNED = re.compile(
    rf"""(?<![\w-])((?:{_FLAG})(?= |['"], )|[\w-]{{1,64}}(?=['"]? ?=|['"]?:))(['"]? ?= ?|['"][:,] ?|:? )"""
)
_VALUE = re.compile(r"""'[^'\n]{0,4096}'|"[^"\n]{0,4096}"|(?<==)\{[^{}\s]{0,4096}\}|[^\s'",;&)}]{1,4096}""")
_ISSUED = re.compile(
    r"(?:(?<=Bearer )|(?<=: Token ))(?=[a-z]*[^a-z\s])[\w.~+/=-]{8,}"
    r"|(?<=Basic )(?=[A-Za-z]*[\d=])[A-Za-z\d+/]{12,}={0,2}"
    r"|\b(hf_[A-Za-z\d]{30,}|gh[pousr]_[A-Za-z\d]{30,}|github_pat_\w{30,}|sk-(?=\D{0,64}\d)[\w-]{32,}|A[KS]IA[A-Z\d]{16})\b"
    r"|(?<=hooks\.slack\.com/services/)[\w/]+|(?<=discord\.com/api/webhooks/)[\w/-]+"
    r"|(?<=PRIVATE KEY-----)[\s\w+/=\\]{16,}"
)
_MAY_HOLD = re.compile(r"[=:@]|--|Bearer |Basic |[\w-]{20}")

_seen: set[str] = set()  # in the settings of this process, so that an error which quotes one is masked too


class _Doubt(Enum):
    """What a value must look like to count as a secret, by how little its name tells."""

    NONE = re.compile(r".+", re.DOTALL)
    NO_PATH = re.compile(r"(?![/~.]|\w:[\\/]).+")
    LOGIN = re.compile(r"(?!\d+:\d+$)[\w.@\\-]*:(?![\\/])\S*")  # no "1000:1000", URL or drive
    SLIGHT = re.compile(r"[^\s<\[]\S{3,}")  # no "<eos>"
    SOME = _CODE
    MORE = re.compile(rf"(?!{_PLAIN_WORDS}$){_CODE.pattern}", re.ASCII)  # no "painting"
    MUCH = re.compile(rf"(?!{_NAME}$){_CODE.pattern}", re.ASCII)  # no "ImageNet21k" either


def _words(name: str) -> list[str]:
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", " ", name).lower()
    return re.findall(r"[a-z]+", _JOINED.sub(r"\1\3 \2\4", spaced))


@lru_cache(maxsize=4096)
def _doubt(name: str) -> _Doubt | None:
    """Gives None for a name that holds no secret."""
    if name in _LOGIN_FLAGS:
        return _Doubt.LOGIN
    if name == "PWD":  # a shell's working directory, and ODBC's password
        return _Doubt.NO_PATH
    words, own = _words(name), _words(name.rpartition(".")[2])
    if not words or (words[-1] in _ABOUT and words[-2:] != ["webhook", "url"]):
        return None
    last, pairs = words[-1], list(pairwise(words))
    if any(word.removesuffix("s") in _SURE for word in words):
        return _Doubt.NONE
    if pairs and pairs[-1][0] in _GRANTING and last in ("token", "key"):
        return _Doubt.NONE
    if last in ("pass", "pw") and pairs and pairs[-1][0] in _LOGINS:
        return _Doubt.NONE
    if own in (["token"], ["pass"], ["pw"]):
        return _Doubt.SLIGHT
    if any(
        {first, second} & _GRANTING and {first, second} & {"token", "key", "tokens", "keys"} for first, second in pairs
    ):
        return _Doubt.SOME
    if len(own) > 1 and own[-2] in _OF_DATA:
        return None
    if last in ("token", "jwt", "auth"):
        return _Doubt.MORE
    return _Doubt.MUCH if last in ("key", "pat", "pass", "pw") else None


def is_secret(name: str, value: object, *, guess: bool = True) -> bool:
    """Tells whether a value is a secret by its dotted name. `max_tokens`, `eos_token` and `label_key` hold none.

    Args:
        guess: Whether any key counts whose value does not read as a name.
    """
    if (doubt := _doubt(name)) is None or (doubt is _Doubt.MUCH and not guess):
        return False
    if isinstance(value, str):
        return bool(doubt.value.fullmatch(re.sub(r"^b'(.*)'$", r"\1", value)))  # bytes are stored as their repr
    return type(value) is int and name.lower().endswith(tuple(_PASSWORDS))


def _in_query(match: re.Match[str]) -> str:
    name, value = match.groups()
    signs = _SIGNING.fullmatch(name.lower()) or (name.lower() in _MAY_SIGN and len(value) >= 10)
    return f"{name}={MASK}" if signs or is_secret(name, value) else match[0]


def _assigned(text: str) -> Iterator[tuple[int, int]]:
    """Finds the values in `password=...`, `'token': '...'` and `--api-key ...`. After a bare colon may come prose."""
    done = 0
    for match in _ASSIGNED.finditer(text):
        name, between = match.groups()
        if match.end() < done or (doubt := _doubt(name)) is None or not (found := _VALUE.match(text, match.end())):
            continue
        quoted = found[0][0] in "'\""
        value = found[0][1:-1] if quoted else found[0]
        prose = not quoted and "=" not in between and (value.isalpha() or not _CODE.fullmatch(value))
        is_next_flag = "," in between and _is_flag(value)
        if (not prose or doubt is _Doubt.LOGIN) and not is_next_flag and is_secret(name, value):
            yield found.start() + quoted, (done := found.end() - quoted)


def without_url_keys(text: str, *, schemeless: bool = True) -> str:
    """Masks the user and the password of each URL or connection string, and what signs or authorises it."""
    text = _IN_QUERY.sub(_in_query, _IN_URL.sub(MASK, text))
    return _IN_DSN.sub(MASK, text) if schemeless and "@" in text else text


def has_login(name: str, text: str) -> bool:
    """Tells whether a setting is a URL or a connection string with a login or a signature."""
    return without_url_keys(text) != text or bool(_NAMES_A_DSN.search(name) and _LOGIN.match(text))


def masked(text: str, known: Collection[str] | None = None) -> str:
    """Masks the secrets in a text, such as an error's: by their form, and those that are `known`, by default all."""
    if _MAY_HOLD.search(text):
        text, pieces, done = _ISSUED.sub(MASK, without_url_keys(text)), [], 0
        for start, end in _assigned(text):
            pieces += [text[done:start], MASK]
            done = end
        text = "".join([*pieces, text[done:]])
    for secret in known_secrets() if known is None else known:
        text = text.replace(secret, MASK)
    return text


def _longest_first(secrets: Collection[str], least: int) -> list[str]:
    """Selects those that can be looked for in other text. A password such as "postgres" is also a word."""
    telling = {text for text in secrets if len(text) >= (16 if text.isalpha() and text.islower() else least)}
    return sorted(telling - {MASK}, key=len, reverse=True)


def known_secrets() -> list[str]:
    """Gives the secrets that this process has in its environment, or has met in settings."""
    return _longest_first({*_seen, *(value for name, value in os.environ.items() if is_secret(name, value))}, 6)


def named_values(tree: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value in nested dicts and lists, with its dotted name. The items of a list share that of the list."""
    if isinstance(tree, Mapping):
        for key, item in tree.items():
            yield from named_values(item, f"{name}.{key}" if name else str(key))
    elif isinstance(tree, list | tuple):
        for item in tree:
            yield from named_values(item, name)
    else:
        yield name, tree


def note_secrets(settings: Any) -> set[str]:
    """Gives the secrets among these settings, and has `masked` look for them from now on."""
    found = set()
    for name, value in named_values(settings):
        if is_secret(name, value):
            found.add(str(value))
        elif isinstance(value, str) and "@" in value:
            found.update(user.partition(":")[2] for user in _IN_URL.findall(value))
            logins = _IN_DSN.findall(value) + (_LOGIN.findall(value) if _NAMES_A_DSN.search(name) else [])
            found.update(re.split("[:/]", login, maxsplit=1)[1].strip('"') for login in logins)
    _seen.update(found)
    return found


def _key(key: Any) -> Any:
    return without_url_keys(key) if isinstance(key, str) and ("://" in key or "@" in key) else key


def _is_flag(item: Any) -> TypeGuard[str]:
    return isinstance(item, str) and (item in _LOGIN_FLAGS or (item.startswith("--") and "=" not in item))


def masked_settings(settings: T, *, spared: str = "") -> T:
    """Masks the secrets in nested dicts and lists. The result depends on nothing else, so that two can be compared.

    Args:
        spared: A text whose secrets stay as they are.
    """
    own = _longest_first(note_secrets(settings), 8)

    def walk(tree: Any, name: str) -> Any:
        if isinstance(tree, Mapping):
            return {_key(key): walk(item, f"{name}.{key}" if name else str(key)) for key, item in tree.items()}
        if isinstance(tree, list | tuple):  # which may be a command line
            return [walk(item, flag if _is_flag(flag) else name) for flag, item in pairwise([None, *tree])]
        hidden = MASK if is_secret(name, tree) else masked(tree, own) if isinstance(tree, str) else tree
        if isinstance(hidden, str) and "@" in hidden and _NAMES_A_DSN.search(name):
            hidden = _LOGIN.sub(MASK, hidden)
        return tree if spared and str(tree) in spared else hidden

    result: T = walk(settings, "")
    return result


def masked_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Masks the values of a line of a log, among which may be the text of an error."""
    return {name: masked(value) if isinstance(value, str) else value for name, value in masked_settings(values).items()}
