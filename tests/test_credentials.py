from pathlib import Path

import pytest

from kgdist.credentials import hidden, redacted, revealed
from kgdist.errors import KgdistError, first_line
from kgdist.settings import as_tree, build_config, updated

URLS = [
    "https://ann:XY@host:8443/data",
    "https://XY@host/data",
    "s3://KEY:XY/XY+XY@bucket/data",
    "https://ann:12/XY@XY?XY#XY@host/data",
    "HTTPS://host/data?a=XY&b=XY%2F#XY",
    "https://host:8443/data?who=XY@XY&sig=XY",
    "https://[::1]:8443/get?file={}&sig=XY",
]


@pytest.mark.parametrize("url", URLS)
def test_no_message_holds_a_urls_secret(url):
    for message in (f"cannot get {url}: no", f"403, url='{url}'", f"{Path(url)} is missing"):
        assert "XY" not in redacted(message) + str(KgdistError(message)) + first_line(OSError(message))


@pytest.mark.parametrize("url", [*URLS, "https://ann:XY XY@host/d", "pipe:curl -H 'Key: XY' host/{}", "pipe:K=XY get"])
def test_no_config_holds_one_and_yet_the_url_can_be_opened(url):
    config = updated(build_config({"paths.data": url, "paths.facts": [url], "experiment.data.copy": url}), {"seed": 1})
    assert "XY" not in str(as_tree(config)) + repr(config) + redacted(url.partition("pipe:")[0])
    assert revealed(config.paths.data) == revealed(config.experiment.data["copy"]) == url


def test_urls_that_differ_only_in_their_queries_stay_apart_and_plain_ones_stay_as_they_are():
    urls = [f"https://host/data?version={number}" for number in range(3)]
    assert list(map(revealed, list(map(hidden, urls)))) == urls
    for plain in ("https://host:8443/data", "s3://bucket/a@b", "runs/what?", "ann@host:/data"):
        assert hidden(plain) == redacted(plain) == plain
