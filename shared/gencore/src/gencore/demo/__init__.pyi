from .oracle import judge as judge
from .oracle import oracle_accuracy as oracle_accuracy
from .scenes import Scenes as Scenes
from .vocabulary import CAPTIONS as CAPTIONS
from .vocabulary import CLASSES as CLASSES
