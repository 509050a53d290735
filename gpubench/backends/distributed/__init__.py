"""The collectives through torch.distributed: NCCL between GPUs, and gloo between processes on a CPU."""

from gpubench.backends.backend import Backend

BACKEND = Backend(("cuda", "cpu"), spans_devices=True, extra="torch", packages=("torch",))
