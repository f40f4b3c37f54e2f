"""The clock and the Azure services. Tools get them by injection, so that tests can replace them."""

from datetime import UTC, datetime
from functools import cache
from typing import Annotated

from toolcrib import ApiKey, HttpClient, Injected, ManagedIdentity
from tools.data_files import build_configuration_error
from tools.operations.config import AzureSearch, Config

# Neither the client nor its credential does I/O before the first request.
_resource_manager = HttpClient(
    "https://management.azure.com",
    credential=ManagedIdentity("https://management.azure.com/.default"),
    name="Azure Resource Manager",
    # One resource's failing health check must not open a breaker for other resources or for restarts.
    breaker=False,
)


async def current_time() -> datetime:
    return datetime.now(UTC).replace(microsecond=0)


async def resource_manager() -> HttpClient:
    return _resource_manager


async def search_service(config: Config) -> HttpClient | None:
    source = config.runbooks and config.runbooks.azure_search
    return _get_search_client(source) if source else None


@cache
def _get_search_client(source: AzureSearch) -> HttpClient:
    credential = (
        ApiKey(source.api_key_setting, header="api-key")
        if source.api_key_setting
        else ManagedIdentity("https://search.azure.com/.default")
    )
    try:
        return HttpClient(source.endpoint, credential=credential, name="Azure AI Search")
    except ValueError:
        advice = 'write it like "https://contoso.search.windows.net"'
        raise build_configuration_error(f"At runbooks.azure_search.endpoint, {advice}.") from None


Now = Annotated[datetime, Injected(current_time, scope=False)]
ResourceManager = Annotated[HttpClient, Injected(resource_manager)]
SearchService = Annotated[HttpClient | None, Injected(search_service)]
