"""What a long step shows, in a log."""

import functools
import http.server
import re
import threading

import gfjax as gf
from gfjax import progress
from gfjax.data.download import fetch
from gfjax.files import sha256_of
from gfjax.models.pretrained import Files
from tests.support import normal


def test_a_log_gets_a_line_with_every_open_bar_while_nothing_else_is_said(monkeypatch):
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0.05)
    display, lines, heard = progress.Progress(True), [], threading.Event()
    with display.bar("loading"), progress.inner_bar("blocks", 4) as advance:
        advance(1, "")
        advance(2, "mlp")
        monkeypatch.setattr(display, "say", lambda text: (lines.append(text), heard.set()))
        assert heard.wait(60)
    time = r"\d:\d\d:\d\d"
    expected = rf"loading: {time} so far; blocks: 2/4, {time} so far, about {time} left, mlp"
    assert re.fullmatch(expected, lines[0])
    assert progress.current_progress() is None


def test_downloads_within_a_bar_say_how_far_they_are(tmp_path, monkeypatch):
    import huggingface_hub

    (file := tmp_path / "a.txt").write_bytes(bytes(3000))
    monkeypatch.setenv("GFJAX_CACHE", str(tmp_path / "cache"))
    display, counts = progress.Progress(False), []
    monkeypatch.setattr(
        display._bars, "update", lambda _, completed, note: counts.append(completed)
    )

    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server, display.bar("loading"):
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/a.txt"
        fetch(url, sha256_of(file))
        assert counts[-1] == 3

        def download(name, file, revision, tqdm_class):
            with (path := tmp_path / file).open("wb") as stream:
                huggingface_hub.file_download.http_get(url, stream, tqdm_class=tqdm_class)
            return path

        monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
        assert Files("someone/tiny").get("b.txt").stat().st_size == 3000 and counts[-1] == 100
        server.shutdown()


def test_a_search_counts_off_its_layers_and_then_its_schedules(tmp_path, monkeypatch):
    shown = {}

    def update(bars, task, completed, note):
        own = next(each for each in bars.tasks if each.id == task)
        if completed is not None:
            shown.setdefault((own.description, own.total), []).append(completed)

    def model(params, x):
        return x @ params["a"]["kernel"] @ params["b"]["kernel"]

    monkeypatch.setattr(progress.columns.Progress, "update", update)
    params = {"a": {"kernel": normal(0, 8, 8)}, "b": {"kernel": normal(1, 8, 8) / 9}}
    seen, unseen = (params, normal(2, 8, 8)), (params, normal(3, 8, 8))
    options = {"max_kl": 1e-2, "formats": ["e4m3", "gf16"]}
    gf.runner.search(model, tmp_path, args=seen, held_out=[unseen], **options)
    scan, (label, total) = shown
    assert scan == ("matmul, layer by layer", 2) and label == "matmul, schedules"
    counts = shown[label, total]
    assert counts == sorted(counts) and counts[0] == 0 and 2 <= counts[-1] < total
