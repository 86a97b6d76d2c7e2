from .devices import upload as upload
from .devices import without_fp16 as without_fp16
from .gaudi import mark_each_call as mark_each_call
from .launch import on_every_rank as on_every_rank
from .signals import StopSignal as StopSignal
from .startup import open_world as open_world
from .world import World as World
