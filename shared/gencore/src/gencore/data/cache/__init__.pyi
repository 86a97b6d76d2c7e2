from .cache import Cache as Cache
from .cache import write_cache as write_cache
from .manifest import is_cache as is_cache
