from tests.gpu import backward_on_another_thread, gpu

__all__ = ["backward_on_another_thread", "gpu"]
