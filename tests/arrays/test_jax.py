"""JAX on the CPU. It runs in a process of its own, since its threads would trouble later forks."""

import importlib.util

import pytest


@pytest.mark.skipif(not importlib.util.find_spec("jax"), reason="needs JAX")
def test_jax_arrays_go_in_and_out(run_program):
    code = """
        import jax, jax.numpy as jnp

        def bits(array):
            array = np.asarray(array)
            return array.dtype, array.shape, array.tobytes()

        with pl.Fabric(["cpu:0", "cpu:1"]) as fabric:
            create, pool = fabric.buffers.create, fabric.pool("cpu:1")
            for name in "bool uint8 int32 float32 complex64 bfloat16 float8_e4m3fn".split():
                block = (np.arange(24).reshape(4, 6) % 5).astype(name)
                for original in (block, block[1, 2], block[:0]):
                    copy = create(jax.device_put(original), "cpu:1")
                    assert bits(copy) == bits(jnp.from_dlpack(copy)) == bits(original), name

            # JAX returns before it has computed. The copy must not.
            array = jax.device_put(np.ones((512, 512), "float32"))
            square = jax.jit(lambda x: x @ x / 512)
            for _ in range(20):
                array = square(array)
            buffer = create(array, "cpu:1")
            assert (buffer.numpy() == 1).all()

            # Neither way is there a copy, and JAX keeps the memory that it is given.
            assert pl.wrap(array).numpy().ctypes.data == array.unsafe_buffer_pointer()
            taken = jnp.from_dlpack(buffer)
            assert taken.unsafe_buffer_pointer() == buffer.numpy().ctypes.data
            buffer.close()
            pool.allocate(MIB).numpy()[:] = 0
            assert bits(taken) == bits(array)

            queue = fabric.queues.create_queue("cpu:0", "cpu:1")
            queue.put({"array": array})
            received = queue.get()["array"]
            assert isinstance(received, jax.Array) and bits(received) == bits(array)

            try:
                fabric.scheduler.schedule(np.zeros(4, "float32"), array)
            except ValueError as error:
                print(error)
    """
    assert "read-only" in run_program(code, JAX_PLATFORMS="cpu")
