from .launch import on_every_rank as on_every_rank
from .signals import StopSignal as StopSignal
from .startup import open_world as open_world
from .world import World as World
