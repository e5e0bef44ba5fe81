"""A secret in a URI reaches the storage, and no message."""

from urllib.parse import unquote, urlsplit

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from distgrow.storage import files
from distgrow.storage.uris import Uri, redacted

SECRET = "s3://key:Hush?Hush/Hush@bucket/run?secret_key=Hush"


@settings(max_examples=300)
@given(
    secret=st.text("Xx/?@+=#: '\\", max_size=8).filter(lambda text: not ("@" in text and "=" in text)),
    options=st.sampled_from(["", "?region=x", "?token=X@X&scheme=http"]),
)
def test_any_secret_is_hidden_and_passed_on_whole(secret, options):
    text = f"s3://key:X{secret}@bucket/a b{options}"
    parsed = urlsplit(Uri.of(text).escaped)
    assert parsed.hostname == "bucket"
    assert unquote(parsed.password) == f"X{secret}"
    assert unquote(parsed.path) == "/a b"
    assert str(files.locate(text) / "c") == "s3://bucket/a b/c"
    assert "X" not in redacted(f"{text} and {Uri.of(text).escaped} and {text!r}", [f"--out={text}"])


@pytest.mark.parametrize(
    "text", ["s3://bucket/ann@shop/run", "hdfs://host:9000/ann@shop", "gs://bucket/a:b@c"]
)
def test_a_path_with_an_at_sign_is_no_secret(text):
    assert str(files.locate(text)) == text


@pytest.mark.parametrize(
    "arguments",
    [
        ["evaluate", "run", "--ouput", SECRET],
        ["evaluate", "run", f"--ouput={SECRET}"],
        [SECRET],
        ["train", "log", "--out", "run", "--set", SECRET],
        ["train", "log", "--out", "run", "--workers", SECRET],
        ["evaluate", SECRET.replace("s3://", "s3:/")],
        ["evaluate", SECRET.replace("s3://", "s4://")],
        ["prepare", SECRET.replace("s3://", "s4://"), "--out", "data"],
    ],
    ids=lambda arguments: " ".join(arguments)[:30],
)
def test_a_mistake_prints_no_secret(command, arguments):
    status, out, said = command(*arguments)
    assert status == 2 and "bucket" in said and "Hush" not in out + said
