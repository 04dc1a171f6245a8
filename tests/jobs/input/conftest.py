import pytest

from jaxgen.jobs.config.job import JobConfig
from jaxgen.jobs.input.files import InputFiles
from jaxgen.jobs.input.prompts import PromptFinder


@pytest.fixture(scope="session")
def open_input():
    def open_files(location, **options):
        config = JobConfig(model="", input=location, output="-", **options)
        return InputFiles(config, PromptFinder(config).header)

    return open_files


@pytest.fixture(scope="session")
def read_rows(tmp_path_factory, open_input):
    """Writes `data` to a file named `name`, and returns the rows that a job reads from it."""
    directory = tmp_path_factory.mktemp("input")

    def write_and_read(name, data, **options):
        (directory / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        return list(open_input(directory / name, **options).read_rows())

    return write_and_read


@pytest.fixture(scope="session")
def read_fields(read_rows):
    """Returns each row's fields, or its error."""
    return lambda *arguments, **options: [row.error or row.fields for row in read_rows(*arguments, **options)]
