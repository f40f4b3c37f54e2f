// One environment. Its releases share everything but the function app and the routes that lead to it.
// Lists that `azd env set` supplies are comma-separated text, because that is what it holds.
targetScope = 'subscription'

@minLength(1)
@maxLength(64)
param environmentName string

param location string

@description('Lower-case letters and digits. A new name makes a new function app beside the old ones.')
@minLength(1)
@maxLength(12) // The host's id is the first 32 characters of the app's name, and must differ between apps.
param release string = 'main'

@allowed(['key', 'entra'])
param auth string = 'key'

@description('With a key: the roles of whoever holds it.')
param keyRoles string = ''

@description('With Entra: client ids that may call, besides VS Code and the Foundry project.')
param allowedClients string = ''

@description('The client id of the app registration. The preprovision hook sets it.')
param entraClientId string = ''

@description('The client id of the Foundry project. The preprovision hook sets it.')
param foundryClientId string = ''

@description('Calls that one instance takes at once.')
@minValue(1)
@maxValue(1000)
param concurrency int = 32

@description('Instances kept running, and paid for, to avoid cold starts.')
@minValue(0)
param alwaysReady int = 0

@minValue(1)
@maxValue(1000)
param maximumInstances int = 40

@allowed([512, 2048, 4096])
param memoryMB int = 2048

@description('private-storage takes the storage account off the internet; private, the function app too.')
@allowed(['public', 'private-storage', 'private'])
param network string = 'public'

@description('The address of whoever runs the gateway. Giving one puts API Management in front.')
param gatewayEmail string = ''

@minValue(1)
param gatewayCallsPerMinute int = 600

param apiCenter bool = false

@description('Who gets alerts. Without any, the owners of the subscription do.')
param alertEmails string = ''

@description('Resource ids of the Container Apps jobs, in this subscription, that the app may start.')
param jobIds string = ''

@description('Resource ids, in this subscription, whose Resource Health status the app may read.')
param healthResourceIds array = []

@description('Resource ids of the AI Search services that the app may query.')
param searchServiceIds array = []

@description('Object ids that may use the store, and so approve any call. Never an agent.')
param administratorIds string = ''

@description('Object ids that may record promotions.')
param releaserIds string = ''

@description('More app settings, by name.')
@secure()
param appSettings object = {}

var vsCode = 'aebc6443-996d-45c2-90f0-388ff96faa56'
var given = {
  clients: '${entraClientId},${vsCode},${foundryClientId},${allowedClients}'
  emails: alertEmails
  jobs: jobIds
  administrators: administratorIds
  releasers: releaserIds
}
// The union drops repeats.
var lists = toObject(
  items(given),
  list => list.key,
  list => union(filter(split(replace(toLower(list.value), ' ', ','), ','), word => !empty(word)), [])
)

var token = uniqueString(subscription().id, environmentName, location)
// The preprovision hook reads the last two, so that an unset variable cannot return them to their defaults.
var tags = { 'azd-env-name': environmentName, TOOLCRIB_AUTH: auth, DEPLOY_NETWORK: network }
var hasNetwork = network != 'public'
var hasGateway = !empty(gatewayEmail)

resource group 'Microsoft.Resources/resourceGroups@2022-09-01' = {
  name: 'rg-${environmentName}'
  location: location
  tags: tags
}

module identity 'modules/identity.bicep' = {
  scope: group
  name: 'identity'
  params: { name: 'id-${token}', location: location }
}

module monitoring 'modules/monitoring.bicep' = {
  scope: group
  name: 'monitoring'
  params: { token: token, location: location, appPrincipalId: identity.outputs.principalId }
}

module alerts 'modules/alerts.bicep' = {
  scope: group
  name: 'alerts'
  params: { location: location, workspaceId: monitoring.outputs.workspaceId, emails: lists.emails }
}

module storage 'modules/storage.bicep' = {
  scope: group
  name: 'storage'
  params: {
    name: 'st${token}'
    location: location
    release: release
    isPrivate: hasNetwork
    appPrincipalId: identity.outputs.principalId
    administratorIds: lists.administrators
    releaserIds: lists.releasers
  }
}

module vault 'modules/key-vault.bicep' = {
  scope: group
  name: 'key-vault'
  params: { name: 'kv-${token}', location: location, appPrincipalId: identity.outputs.principalId }
}

module vnet 'modules/network.bicep' = if (hasNetwork) {
  scope: group
  name: 'network'
  params: { name: 'vnet-${token}', location: location, storageId: storage.outputs.id }
}

module app 'modules/function-app.bicep' = {
  scope: group
  name: 'app-${release}'
  params: {
    name: 'func-${token}-${release}'
    location: location
    identityId: identity.outputs.id
    packageUrl: storage.outputs.packageUrl
    concurrency: concurrency
    alwaysReady: alwaysReady
    maximumInstances: maximumInstances
    memoryMB: memoryMB
    vnetName: hasNetwork ? vnet.outputs.name : ''
    isPrivate: network == 'private'
  }
}

// A mistaken setting could open the endpoint or split the store, so these come only from the parameters.
var reserved = [
  'azurefunctionsjobhost__extensions__mcp__system'
  'azurewebjobsstorage'
  'website_auth'
  'toolcrib_allowed_clients'
  'toolcrib_audience'
  'toolcrib_auth'
  'toolcrib_dev'
  'toolcrib_encryption_key'
  'toolcrib_issuer'
  'toolcrib_key_roles'
  'toolcrib_state'
  'toolcrib_table'
  'toolcrib_tenant_id'
]
var reservedNames = filter(
  map(items(appSettings), setting => setting.key),
  name => !empty(filter(reserved, part => contains(replace(replace(toLower(name), ':', '__'), '.', '_'), part)))
)

module access 'modules/access.bicep' = {
  scope: group
  name: 'access-${release}'
  params: {
    appName: app.outputs.name
    useEntra: auth == 'entra'
    keyRoles: keyRoles
    clientId: entraClientId
    allowedClients: lists.clients
    identityClientId: identity.outputs.clientId
    storageEndpoints: storage.outputs.endpoints
    table: storage.outputs.stateTable
    release: release
    encryptionKeyReference: vault.outputs.keyReference
    insightsName: monitoring.outputs.insightsName
    appSettings: appSettings
    reservedNamesInAppSettings: any(join(reservedNames, ', '))
  }
}

module gateway 'modules/gateway.bicep' = if (hasGateway) {
  scope: group
  name: 'gateway-${release}'
  params: {
    name: 'apim-${token}'
    location: location
    email: gatewayEmail
    release: release
    backendUrl: app.outputs.mcpUrl
    callsPerMinute: gatewayCallsPerMinute
    useEntra: auth == 'entra'
    clientId: entraClientId
    allowedClients: lists.clients
    vnetName: network == 'private' ? vnet.outputs.name : ''
  }
  dependsOn: [access]
}

module catalog 'modules/api-center.bicep' = if (apiCenter) {
  scope: group
  name: 'catalog-${release}'
  params: {
    name: 'apic-${token}'
    location: location
    title: environmentName
    release: release
    mcpUrl: hasGateway ? gateway.outputs.mcpUrl : app.outputs.mcpUrl
  }
}

resource jobStarter 'Microsoft.Authorization/roleDefinitions@2022-04-01' = if (!empty(lists.jobs)) {
  name: guid(subscription().id, token, 'job-starter')
  properties: {
    roleName: 'Job starter (${environmentName}, ${token})'
    description: 'Start a Container Apps job and read its executions.'
    type: 'CustomRole'
    assignableScopes: [subscription().id]
    permissions: [
      {
        actions: ['Microsoft.App/jobs/read', 'Microsoft.App/jobs/start/action', 'Microsoft.App/jobs/executions/read']
      }
    ]
  }
}

module jobs 'modules/job-access.bicep' = [
  for id in lists.jobs: {
    scope: resourceGroup(split(id, '/')[2], split(id, '/')[4])
    name: 'job-${uniqueString(id, token)}'
    params: { jobName: split(id, '/')[8], roleId: jobStarter.id, principalId: identity.outputs.principalId }
  }
]

resource healthReader 'Microsoft.Authorization/roleDefinitions@2022-04-01' = if (!empty(healthResourceIds)) {
  name: guid(subscription().id, token, 'health-reader')
  properties: {
    roleName: 'Health reader (${environmentName}, ${token})'
    description: 'Read availability statuses from Resource Health.'
    type: 'CustomRole'
    assignableScopes: [subscription().id]
    permissions: [
      {
        actions: [
          'Microsoft.ResourceHealth/availabilityStatuses/read'
          'Microsoft.ResourceHealth/availabilityStatuses/current/read'
        ]
      }
    ]
  }
}

var healthGroupIds = union(map(healthResourceIds, id => join(take(split(toLower(id), '/'), 5), '/')), [])

module health 'modules/health-access.bicep' = [
  for id in healthGroupIds: {
    scope: resourceGroup(split(id, '/')[2], split(id, '/')[4])
    name: 'health-${uniqueString(id, token)}'
    params: { roleId: healthReader.id, principalId: identity.outputs.principalId }
  }
]

module search 'modules/search-access.bicep' = [
  for id in union(map(searchServiceIds, id => toLower(id)), []): {
    scope: resourceGroup(split(id, '/')[2], split(id, '/')[4])
    name: 'search-${uniqueString(id, token)}'
    params: { serviceName: split(id, '/')[8], principalId: identity.outputs.principalId }
  }
]

// azd keeps these in the environment, where the hooks and the release workflow read them.
output AZURE_RESOURCE_GROUP string = group.name
output AZURE_TENANT_ID string = tenant().tenantId
output AZURE_FUNCTION_NAME string = app.outputs.name
output APP_ID string = app.outputs.id
output APP_URL string = app.outputs.url
output APP_PRINCIPAL_ID string = identity.outputs.principalId
output ENCRYPTION_KEY_RESOURCE_ID string = vault.outputs.keyResourceId
output STORAGE_ACCOUNT string = storage.outputs.name
output MCP_URL string = hasGateway ? gateway.outputs.mcpUrl : app.outputs.mcpUrl
