"""Timeouts that several packages must agree on, and torch's variables for them."""

# Twenty days fits a 32-bit count of milliseconds, which NCCL's monitor uses. Centuries overflow
# inside torch, and then hang or time out at once.
LIFTED_SECONDS = 20 * 24 * 3600

NCCL_WITHOUT_TIMEOUTS = {
    "TORCH_NCCL_ENABLE_MONITORING": "0",
    "TORCH_NCCL_HEARTBEAT_TIMEOUT_SEC": str(LIFTED_SECONDS),
    "TORCH_NCCL_NONBLOCKING_TIMEOUT": str(LIFTED_SECONDS),
}
ABSENT_RANK_SECONDS = 30.0  # how long to wait for a rank that distdebug does not start
