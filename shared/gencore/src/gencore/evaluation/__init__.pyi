from .copies import CopySearch as CopySearch
from .features import Features as Features
from .features import load_features as load_features
from .reference import open_reference as open_reference
from .scorer import ImageScorer as ImageScorer
from .scorer import reference_size as reference_size
from .statistics import Means as Means
from .statistics import frechet_distance as frechet_distance
