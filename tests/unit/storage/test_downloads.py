"""Published weights reach the cache whole, or not at all."""

import pytest
from weights_server import publish, serving

from odet import OdetError
from odet.config.files import locate
from odet.storage.downloads import cache_file, download, published_weights

CONTENT = bytes(range(256)) * 100


@pytest.fixture
def server():
    with serving(CONTENT) as server:
        yield server


@pytest.fixture
def url(server, tmp_path, monkeypatch):
    return publish(server, tmp_path / "wheel/configs", monkeypatch)


def test_a_zoo_config_has_its_weights_by_name_and_by_path():
    name = "mmdet::yolox/yolox_tiny_8x8_300e_coco.py"
    assert published_weights(name).endswith("_20211124_171234-b4047906.pth")
    assert published_weights(locate(name)) == published_weights(name)


@pytest.mark.parametrize(
    ("name", "message"),
    [("mmdet::_base_/default_runtime.py", "publishes no weights"), (__file__, "config alone")],
)
def test_other_configs_have_none(name, message):
    with pytest.raises(OdetError, match=message):
        published_weights(name)


def test_a_file_is_fetched_once(server, url):
    assert published_weights("mmdet::family/model.py") == url
    assert download(url).read_bytes() == download(url).read_bytes() == CONTENT
    assert server.requests == 1


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"bytes_sent": 1000}, "closed after 1,000 of 25,600 bytes"),
        ({"content": CONTENT[::-1]}, "SHA-256 begins with"),
        ({"status": 404}, "Not Found"),
    ],
)
def test_a_failed_download_leaves_nothing(server, url, fault, message):
    vars(server).update(fault)
    with pytest.raises(OdetError, match=message) as caught:
        download(url)
    assert caught.value.finding.code == "download-failed"
    assert list(cache_file(url).parent.iterdir()) == []


def test_offline_the_message_says_where_to_put_the_file(server, url):
    server.shutdown()
    server.server_close()
    with pytest.raises(OdetError, match="refused") as caught:
        download(url)
    assert str(cache_file(url)) in caught.value.finding.remedy


def test_a_date_in_a_users_url_is_not_a_hash(server, url):
    assert download(server.url("mine-20240131.pth")).read_bytes() == CONTENT
