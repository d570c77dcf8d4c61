"""DI-engine's name for the replay buffer."""

from rlpipe.data.buffer.replay import ReplayBuffer

DequeBuffer = ReplayBuffer
