"""How `serve` guards itself: against web pages, large bodies, slow clients and its own end."""

import json
import os
import re
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest
from launchers import mpirun
from program import run
from serving import CHAT, COMPLETIONS, serve
from tiny import FLOAT, load, make_model, some_tokens, their_greedy
from tokenizers import Tokenizer, decoders, models
from transformers import AutoTokenizer

MIB = 1 << 20
SHORT = {"prompt": [1], "max_tokens": 1}
ENDLESS = {"prompt": [1, 2], "max_tokens": 60_000, "ignore_eos": True}
PAGE = "https://app.example.com"


@pytest.fixture(scope="module")
def loud(tmp_path_factory):
    """Each token is a KiB of text, so a stream soon fills the sockets."""
    folder = make_model(tmp_path_factory.mktemp("loud"), max_position_embeddings=65_536)
    tokenizer = Tokenizer(models.BPE({f"{i:03} " * 256: i for i in range(256)}, []))
    tokenizer.decoder = decoders.Fuse()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def chatty(smollm2, tmp_path_factory):
    folder = tmp_path_factory.mktemp("chatty")
    tokenizer = AutoTokenizer.from_pretrained(smollm2)
    tokenizer.save_pretrained(folder)
    return make_model(
        folder,
        vocab_size=len(tokenizer),
        num_hidden_layers=1,
        hidden_size=16,
        max_position_embeddings=4096,
    )


@pytest.fixture(scope="module")
def usual(llama):
    with serve(llama) as served:
        yield served


def head(length, path=COMPLETIONS):
    return f"POST {path} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode()


def response_to(served, method, path, headers, body=None):
    with closing(HTTPConnection(*served.address, timeout=60)) as connection:
        connection.request(method, path, body and json.dumps(body), headers)
        response = connection.getresponse()
        response.read()
    return response


def events_of(response):
    *events, done, _ = response.read().decode().split("\n\n")
    assert done == "data: [DONE]"
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_a_foreign_host_or_origin_is_refused(usual):
    port = usual.address[1]
    hosts = ["evil.test", f"evil.test:{port}", "localhost.evil.test", "127.0.0.1.evil.test"]
    hosts += ["localhost@evil.test", "localhost:1.evil.test", "192.0.2.1", "[::2]", ""]
    origins = [PAGE, "null", "", "http://localhost:1", f"http://localhost.evil.test:{port}"]
    foreign = [("Host", host) for host in hosts] + [("Origin", origin) for origin in origins]
    for name, value in foreign:
        for path, body in [(COMPLETIONS, SHORT), ("/metrics", None), ("/health", None)]:
            error = usual.ask(path, body, 403, {name: value})["error"]
            assert f"--allow-{name.lower()}" in error["message"]
    preflight = response_to(usual, "OPTIONS", CHAT, {"Origin": PAGE})
    assert preflight.status == 403 and "Access-Control-Allow-Origin" not in preflight.headers
    twice = b"GET /health HTTP/1.1\r\nHost: localhost\r\nHost: evil.test\r\n\r\n"
    assert usual.exchange(twice).startswith(b"HTTP/1.1 400")
    assert usual.metric("prompt_tokens_total") == 0

    for host in ("localhost", f"LocalHost.:{port}", "127.0.0.1:9", f"[::1]:{port}"):
        usual.ask(COMPLETIONS, SHORT, headers={"Host": host, "Origin": usual.url})


def test_allowed_hosts_and_origins_get_answers_that_a_browser_accepts(llama):
    flags = ["--allow-origin", "HTTPS://App.example.com:443/", "--allow-origin", "http://b.test:81"]
    with serve(llama, *flags, "--allow-host", "LLM.example.com", "--api-key", "key") as served:
        asked = {"Access-Control-Request-Headers": "authorization,x-stainless-os", "Origin": PAGE}
        preflight = response_to(served, "OPTIONS", CHAT, asked)
        assert preflight.status == 204
        assert preflight.headers["Access-Control-Allow-Origin"] == PAGE
        assert preflight.headers["Access-Control-Allow-Headers"] == "authorization,x-stainless-os"
        assert "POST" in preflight.headers["Access-Control-Allow-Methods"]

        sent = {"Host": "llm.example.com:443", "Origin": PAGE, "Authorization": "Bearer key"}
        for more, body, status, readable in [
            ({}, SHORT, 200, PAGE),
            ({}, {**SHORT, "stream": True}, 200, PAGE),
            ({}, {"prompt": []}, 400, PAGE),
            ({}, {"prompt": " " * 3 * MIB}, 413, PAGE),
            ({"Authorization": ""}, SHORT, 401, PAGE),
            ({"Origin": "http://b.test:81"}, SHORT, 200, "http://b.test:81"),
            ({"Origin": "http://b.test"}, SHORT, 403, None),
            ({"Origin": PAGE + ".evil.test"}, SHORT, 403, None),
            ({"Host": "example.com"}, SHORT, 403, None),
        ]:
            response = response_to(served, "POST", COMPLETIONS, sent | more, body)
            assert response.status == status
            assert response.headers["Access-Control-Allow-Origin"] == readable


def test_a_bad_guard_flag_is_refused_before_the_model_is_read():
    for flag, value in [
        ("--allow-origin", "example.com"),
        ("--allow-origin", "https://example.com/page"),
        ("--allow-host", "https://example.com"),
        ("--allow-host", ""),
        ("--max-body-size", "0"),
        ("--shutdown-timeout", -1),
    ]:
        assert flag in run("serve", "no/such/folder", "--port", 0, flag, value, status=2).stderr


def test_an_announced_body_takes_no_memory(llama):
    limited = ["prlimit", f"--as={2 << 30}"]
    flags = ("--max-body-size", "64MiB", "--max-memory", "cpu=64MiB")
    with serve(llama, *flags, launcher=limited) as served, ExitStack() as clients:
        served.ask(COMPLETIONS, SHORT)
        before = served.status_bytes("VmSize")
        for _ in range(60):
            clients.enter_context(served.connect()).sendall(head(64 * MIB) + b"{")
        served.ask(COMPLETIONS, SHORT)
        assert served.status_bytes("VmSize") < before + 64 * MIB


def test_a_huge_body_is_refused_at_once(chatty):
    text = "word " * (12 * MIB)
    with serve(chatty) as served:
        before = served.status_bytes("VmHWM")
        for path, body in [
            ("/tokenize", {"prompt": text}),
            (CHAT, {"messages": [{"role": "system", "content": text}]}),
        ]:
            assert "--max-body-size" in served.refusal(path, body, 413)
        assert served.status_bytes("VmHWM") < before + MIB


def test_the_costliest_requests_stay_within_the_plan(chatty):
    size, values = 2 * MIB, 131_000
    tool = {"name": "f", "parameters": {"properties": {str(i): {} for i in range(values)}}}
    scored = {"prompt": [some_tokens(250)] * 8, "max_tokens": 0, "echo": True, "logprobs": 20}
    longest = max(AutoTokenizer.from_pretrained(chatty).vocab.items(), key=lambda t: len(t[0]))[1]
    call = {"function": {"name": "f", "arguments": "[" + "0," * (size // 2 - 1) + "0]"}}
    requests = [
        ("/tokenize", {"messages": [{"role": "assistant", "tool_calls": [call]}]}, 400),
        ("/tokenize", {"prompt": "7" * size}, 200),
        ("/tokenize", {"prompt": "a" * size}, 200),
        ("/tokenize", {"messages": [{"role": "user", "content": " " * size}]}, 200),
        ("/detokenize", {"tokens": [longest] * values}, 200),
        (CHAT, {"messages": [{"role": "system", "content": "é" * (size // 6)}]}, 400),
        (CHAT, {"messages": [{"role": "user", "content": "Hi"}] * 10_000}, 400),
        (CHAT, {"messages": [], "tools": [{"function": tool}]}, 400),
        (COMPLETIONS, SHORT | dict.fromkeys(map(str, range(values))), 200),
        (COMPLETIONS, {"prompt": [1] * 4000, "n": 2048, "return_token_ids": True}, 400),
        (COMPLETIONS, scored, 200),
    ]
    with serve(chatty, "--context", 4096, "--batch", 1) as served, ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda request: served.ask(*request), requests))
        assert served.status_bytes("VmHWM") <= served.plan["predicted_peak_rss_bytes"]


def test_a_long_answer_is_written_as_it_is_read(llama):
    prompts = [some_tokens(250, seed) for seed in range(96)]
    scored = {"max_tokens": 0, "echo": True, "logprobs": 20}
    with serve(llama, *FLOAT, "--batch", 1) as served:
        last = served.ask(COMPLETIONS, scored | {"prompt": prompts[-1]})["choices"][0]
        before = served.status_bytes("VmHWM")
        answer = served.ask(COMPLETIONS, scored | {"prompt": prompts})
        assert answer["choices"][-1] == last | {"index": 95}
        assert served.status_bytes("VmHWM") - before < len(json.dumps(answer)) / 2


def test_stalled_uploads_hold_up_no_small_request_and_give_way_to_a_large_one(usual):
    def stall(client):
        client.sendall(head(2 * MIB) + b" " * (MIB - 100_000))
        return client.recv(12)

    with ThreadPoolExecutor(40) as pool, ExitStack() as stack:
        clients = [stack.enter_context(usual.connect()) for _ in range(40)]
        uploads = [pool.submit(stall, client) for client in clients]
        for client in clients:
            stack.callback(client.shutdown, socket.SHUT_RDWR)
        time.sleep(0.2)
        for padding in (0, 20_000):
            usual.ask(COMPLETIONS, SHORT | {"user": "x" * padding})
        assert not any(upload.done() for upload in uploads)
        usual.ask(COMPLETIONS, SHORT | {"user": "x" * MIB})
        assert next(as_completed(uploads)).result() == b"HTTP/1.1 408"
        assert not all(upload.done() for upload in uploads)


def test_many_large_uploads_at_once_are_slowed_down_and_all_answered(usual):
    body = json.dumps(SHORT | {"user": "x" * MIB}).encode()
    before = usual.status_bytes("VmHWM")
    with ThreadPoolExecutor(40) as clients:
        list(clients.map(lambda _: usual.ask(COMPLETIONS, body), range(40)))
    assert usual.status_bytes("VmHWM") < before + 24 * MIB


def test_idle_connections_give_way_when_descriptors_run_out(llama):
    with serve(llama, launcher=["prlimit", "--nofile=32"]) as served, ExitStack() as idle:
        for _ in range(30):
            idle.enter_context(served.connect())
        started = time.monotonic()
        served.ask(COMPLETIONS, SHORT)
        assert time.monotonic() - started < 30


def test_a_client_that_stops_reading_pauses_only_its_own_answer(loud):
    body = ENDLESS | {"max_tokens": 2000, "return_token_ids": True}
    with serve(loud, *FLOAT, "--context", 2048, "--batch", 1) as served:
        expected = served.ask(COMPLETIONS, body)["choices"][0]
        with closing(served.send(COMPLETIONS, body | {"stream": True})) as stalled:
            served.wait_for("prompt_tokens_total", 4)
            served.wait_for("running_sequences", 0)
            # This takes the only sequence, so the stream's cache must be computed again.
            assert served.tokens([9, 8], 4) == their_greedy(load(loud), [9, 8], 4)
            assert served.metric("generated_tokens_total") == 2004
            choices = [event["choices"][0] for event in events_of(stalled.getresponse())]
        assert "".join(choice["text"] for choice in choices) == expected["text"]
        assert choices[-1]["token_ids"] == expected["token_ids"]


def test_unread_streams_are_dropped_when_their_memory_is_needed(loud):
    with serve(loud, "--context", 65_536) as served, ExitStack() as stalled:
        for _ in range(16):
            stalled.callback(served.send(COMPLETIONS, ENDLESS | {"stream": True}).close)
        served.wait_for("prompt_tokens_total", 32)
        served.ask(COMPLETIONS, SHORT)
        assert served.metric("cancelled_requests_total") > 0


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_signal_lets_accepted_requests_finish(ranks, loud):
    body = ENDLESS | {"max_tokens": 1500, "stream": True}
    launcher = mpirun(ranks) if ranks > 1 else ()
    flags = ("--context", 2048, "--batch", 1, "--tp", ranks, "--threads", 1)
    # Ranks that share their cores with other tests can take longer than the default.
    seconds = 20 if ranks == 1 else 300
    flags += () if ranks == 1 else ("--shutdown-timeout", seconds)
    with serve(loud, *flags, launcher=launcher) as served, ExitStack() as stack:
        running, waiting, idle = (
            stack.enter_context(closing(served.send(*request)))
            for request in [(COMPLETIONS, body), (COMPLETIONS, body), ("/health",)]
        )
        idle.getresponse().read()
        streams = [running.getresponse(), waiting.getresponse()]
        for process in served.ranks():
            os.kill(process, signal.SIGTERM)
        served.wait_for_message(f"up to {seconds} s")
        idle.request("GET", "/health")
        assert idle.getresponse().status == 503
        with pytest.raises(ConnectionRefusedError):
            served.connect()
        for stream in streams:
            assert events_of(stream)[-1]["choices"][0]["finish_reason"] == "length"
        assert served.process.wait(15) == (-signal.SIGTERM if ranks == 1 else 128 + signal.SIGTERM)


def test_a_request_that_outlasts_the_shutdown_gets_an_error(loud):
    flags = ("--context", 65_536, "--batch", 2, "--shutdown-timeout", 0)
    with (
        serve(loud, *flags) as served,
        closing(served.send(COMPLETIONS, ENDLESS)) as whole,
        closing(served.send(COMPLETIONS, ENDLESS | {"stream": True})) as streamed,
    ):
        served.wait_for("prompt_tokens_total", 4)
        served.process.send_signal(signal.SIGINT)
        assert "stopping" in events_of(streamed.getresponse())[-1]["error"]["message"]
        assert whole.getresponse().status == 503
        assert served.process.wait(15) == -signal.SIGINT


def test_a_second_signal_ends_the_server_at_once(loud):
    with serve(loud, "--context", 65_536) as served, closing(served.send(COMPLETIONS, ENDLESS)):
        served.wait_for("running_sequences", 1)
        served.process.terminate()
        time.sleep(0.3)
        assert served.process.poll() is None
        served.process.terminate()
        assert served.process.wait(10) == -signal.SIGTERM


def test_weights_that_change_under_the_server_give_an_error(own_llama, tmp_path):
    other = make_model(tmp_path / "other", seed=1)
    on_disk = tmp_path / "map.json"
    on_disk.write_text(json.dumps({"": "cpu", "model.layers.1": "disk"}))
    with serve(own_llama, *FLOAT, "--device-map", on_disk) as served:
        assert served.tokens([1, 5], 4) == their_greedy(load(own_llama), [1, 5], 4)
        shutil.copyfile(other / "model.safetensors", own_llama / "model.safetensors")
        assert re.search(r"model\.safetensors.*modified", served.refusal(COMPLETIONS, SHORT, 500))
        assert served.process.wait(15) == 1
