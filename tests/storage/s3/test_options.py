"""Checks that need no server: URLs, `storage_options`, and missing extras."""

from pathlib import Path

import pytest

import diskreplay as dr
from tests.helpers import run_python


@pytest.mark.parametrize(
    ("path", "options", "words"),
    [
        ("s3://", None, "s3://bucket/prefix"),
        ("s3://key:hush/hush@bucket/x", None, "s3://bucket/prefix"),
        ("s3://bucket/a/../b", None, "s3://bucket/prefix"),
        ("s3://bucket/a?secret=hush", None, "s3://bucket/prefix"),
        (Path("s3://bucket/a"), None, "URL as a str"),
        ("gs://hush@bucket/a", None, "begins 'gs://'"),
        ("s3://bucket", {"secret": "hush"}, "no 'secret'.*aws_secret_access_key"),
        ("s3://bucket", {"aws_secret_access_key": "hush"}, "both"),
        ("s3://bucket", {"aws_session_token": b"hush"}, "must be str"),
        ("s3://bucket", {"endpoint_url": "http://a:hush@127.0.0.1:1"}, "without a user"),
        ("s3://bucket", {"cache_size": "much"}, "2GB"),
        ("s3://bucket", "hush", "must be a dict"),
    ],
)
def test_bad_urls_and_options_are_refused_without_being_repeated(path, options, words):
    with pytest.raises(ValueError, match=words) as caught:
        dr.open(path, "a", storage_options=options)
    assert "hush" not in str(caught.value)


def test_missing_extras_are_named():
    code = """
        sys.modules.update(botocore=None, ray=None)
        from diskreplay.rllib import *
        for line in (
            "dr.open('s3://bucket')",
            "from diskreplay.rllib import ReplayActor",
            "import diskreplay.integrations.ray",
        ):
            try:
                exec(line)
            except ImportError as error:
                print(str(error).split()[-1])
    """
    assert run_python(code).split() == ['"diskreplay[s3]".', *['"diskreplay[ray]".'] * 2]
