"""Traced programs on disk: a later process finds them, and never one that is not its own."""

import dataclasses
import types

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache
from jax.extend.core import Primitive
from jax.interpreters import mlir

import jquant
from jquant import cli
from jquant.generation import warm_up
from jquant.models import block, programs, trace_cache
from pallas_kernels import notices, target
from tests.support import reference_model, tiny
from tests.support.compiling import compilations

CONFIG = tiny.config("llama")
PROMPT = tiny.token_ids(9).tolist()


def is_right(config=CONFIG):
    expected = reference_model.greedy(config, tiny.weights(config), PROMPT, 6)
    return tiny.model(config).generate(PROMPT, max_new_tokens=6, stop=[]) == expected


def restart():
    """Forgets what a new process would not know."""
    jax.clear_caches()
    compilation_cache.reset_cache()
    notices._warn_once.cache_clear()
    warm_up._compiled.clear()


@pytest.fixture
def folder(tmp_path):
    before = jax.config.jax_compilation_cache_dir
    jax.config.update("jax_compilation_cache_dir", str(tmp_path))
    restart()
    yield tmp_path / trace_cache.FOLDER
    jax.config.update("jax_compilation_cache_dir", before)
    compilation_cache.reset_cache()


def test_a_later_process_traces_no_block_and_gives_the_same(folder, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")  # For its loop of steps.
    with compilations() as compiled:
        assert is_right()
    assert compiled.count("jit(_block)") == compiled.count("jit(decode_steps)") == 1
    names = sorted(path.name.partition("-")[0] for path in folder.iterdir())
    assert names == ["block", "decode_steps", "draw_tokens", "last_logits"]
    restart()
    monkeypatch.setattr(block, "parallel", None)
    assert is_right()


def test_models_that_differ_only_in_their_rope_share_no_program(folder, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    other = CONFIG | {"rope_theta": 3.0}
    tokens = [reference_model.greedy(c, tiny.weights(c), PROMPT, 6) for c in (CONFIG, other)]
    assert tokens[0] != tokens[1]
    assert is_right()
    assert is_right(other)


def test_using_a_spec_does_not_change_its_key():
    spec = dataclasses.replace(tiny.model(CONFIG).config)
    unused = trace_cache._digest(spec)
    assert spec.mixers and spec.is_built_in
    assert trace_cache._digest(spec) == unused


@pytest.mark.gpu
def test_kernels_and_cudnn_are_kept(folder, monkeypatch):
    config = tiny.config(hidden_size=128, head_dim=64, max_position_embeddings=2048)
    model, prompt = tiny.model(config, bits=4, dtype="float16"), tiny.token_ids(1100).tolist()
    first = model.generate(prompt, max_new_tokens=6, stop=[])
    restart()
    monkeypatch.setattr(block, "parallel", None)
    assert model.generate(prompt, max_new_tokens=6, stop=[]) == first


@dataclasses.dataclass
class Counted:
    """A small kept function, and how often it was traced."""

    traces: int = 0

    def __call__(self, size=3, factor=2):
        """Each call has a `jit` of its own, as a new process would."""

        @programs.program(static_from=2, donate_argnums=1, result_like=lambda *args: args[1])
        def scale(_, x, factor):
            self.traces += 1
            return x * factor

        x = jax.numpy.arange(size, dtype="float32")
        assert scale(None, x, factor).tolist() == [factor * i for i in range(size)]
        assert x.is_deleted()
        return self.traces


def test_all_that_tracing_reads_is_in_the_key(folder, monkeypatch):
    run = Counted()
    assert [run(), run(), run(size=4), run(factor=3)] == [1, 1, 2, 3]
    with jax.default_matmul_precision("highest"):
        assert run() == 4
    monkeypatch.setenv("JQUANT_GPU_TARGET", "sm_80")
    assert run() == 5
    monkeypatch.setattr(trace_cache, "_source_digest", lambda: "edited")
    assert run() == 6
    monkeypatch.setattr(jax, "__version__", "99")
    assert [run(), run()] == [7, 7]


class OwnFactor(float):
    """Stands for a layer of a user's own family."""


def test_a_program_with_a_users_own_code_is_not_kept(folder):
    run = Counted()
    assert [run(factor=OwnFactor(2)), run(factor=OwnFactor(2))] == [1, 2]


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:99] + b"!" + b[100:]])
def test_a_damaged_file_is_replaced(folder, damage):
    run = Counted()
    run()
    [path] = folder.iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [run(), run()] == [2, 2]


def test_a_folder_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("in the way")
    run = Counted()
    assert [run(), run()] == [1, 2]
    assert folder.read_text() == "in the way"


def test_nothing_is_kept_with_the_cache_off_or_from_source_edited_since_import(folder, monkeypatch):
    run = Counted()
    with jax._src.config.enable_compilation_cache(False):
        run()
    monkeypatch.setattr(trace_cache, "_IMPORTED_AT", 0)
    run()
    assert not folder.exists()


def test_a_later_process_gets_the_warnings_of_tracing(folder, monkeypatch):
    card = types.SimpleNamespace(compute_capability="9.0", core_count=132)
    monkeypatch.setattr(target, "local_gpu", lambda: card)
    for _ in range(2):
        with pytest.warns(notices.SlowPathWarning):  # The kernels take no float32.
            assert is_right()
        restart()
        monkeypatch.setattr(block, "parallel", None)


def test_a_gpu_compiles_every_program_before_it_runs_the_first(tmp_path, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    restart()
    with compilations() as while_loading:
        model = jquant.LanguageModel.from_pretrained(tiny.write(tmp_path, CONFIG), dtype="float32")
    assert "jit(draw_tokens)" in while_loading

    def compile_ahead(*args, side_by_side=warm_up.side_by_side):
        side_by_side(*args)
        compiled.append("running")

    monkeypatch.setattr(warm_up, "side_by_side", compile_ahead)
    with compilations() as compiled:
        ids = model.generate(PROMPT, max_new_tokens=6, stop=[])
    assert ids == reference_model.greedy(CONFIG, tiny.weights(CONFIG), PROMPT, 6)
    assert compiled[-1] == "running"
    assert "jit(draw_tokens)" not in compiled
    assert compiled.count("jit(_block)") == compiled.count("jit(decode_steps)") == 1


def test_transformations_still_reach_the_model(folder):
    model, ids = tiny.model(CONFIG), tiny.token_ids(5)[None]
    logits = model(ids)
    assert any(folder.iterdir())
    assert not logits.committed
    assert jax.numpy.allclose(jax.vmap(model)(ids[None])[0], logits, atol=1e-4)
    gradient = jax.grad(lambda model: model(ids).sum())(model)
    assert gradient.decoder.blocks[0].o_proj.weight.any()


def test_one_weight_may_be_traced_while_the_activations_are_not(folder):
    model, ids = tiny.model(CONFIG), tiny.token_ids(5)[None]
    first, *others = model.decoder.blocks

    def total(gain):
        blocks = first._replace(post_attention_layernorm=gain), *others
        decoder = dataclasses.replace(model.decoder, blocks=blocks)
        return dataclasses.replace(model, decoder=decoder)(ids).sum()

    gain = first.post_attention_layernorm
    assert jax.grad(total)(gain).any()
    assert jax.numpy.allclose(jax.vmap(total)(gain[None])[0], total(gain), rtol=1e-4)


def test_the_command_line_names_the_folder_of_a_damaged_program(folder, monkeypatch, capsys):
    def compile_something(_):
        with jax._src.config.persistent_cache_min_compile_time_secs(0):
            jax.jit(lambda x: x + 1)(1)

    monkeypatch.setattr(cli.inspect, "run", compile_something)
    assert cli.main(["inspect", "any"]) == 0 and capsys.readouterr().err == ""
    [entry] = folder.parent.glob("*-cache")
    entry.write_bytes(entry.read_bytes()[:100])
    assert cli.main(["inspect", "any"]) == 0
    assert f"delete {folder.parent}," in capsys.readouterr().err


@pytest.mark.kernel  # The versions of JAX that have kernels are those that reuse a context.
def test_nothing_is_lowered_in_the_context_of_a_program_that_another_thread_compiles():
    """A kernel loads MLIR dialects into its context, which would crash that thread."""
    contexts, spy = [], Primitive("spy")
    spy.def_abstract_eval(lambda x: x)
    mlir.register_lowering(spy, lambda ctx, x: contexts.append(ctx.module_context.context) or [x])
    scaled = programs.program(static_from=1)(lambda x, factor: spy.bind(x) * factor)
    x = jax.ShapeDtypeStruct((4,), "float32")
    with programs.compiling_only():
        for factor in range(3):
            scaled(x, factor)
        jax.jit(spy.bind).lower(x)
    assert len(set(map(id, contexts))) == len(contexts) == 4
