from . import envs as envs
from .tools.check import check_env as check_env
from .tools.collect import collect as collect
from .tools.diagnose import diagnose as diagnose
from .tools.evaluate import evaluate as evaluate
from .tools.report.files import report as report
from .tools.sweep.experiment import sweep as sweep
from .tools.train import resume as resume
from .tools.train import train as train
from .tools.trained import TrainedPolicy as TrainedPolicy
from .tools.trained import export as export
from .tools.trained import load_policy as load_policy
from .utils.errors import RunError as RunError
from .utils.errors import UsageError as UsageError

__version__: str
