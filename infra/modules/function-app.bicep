// One release's app. Its settings are in access.bicep, which writes them in a safe order.
param name string
param location string
param identityId string
param packageUrl string
param concurrency int
param alwaysReady int
param maximumInstances int
param memoryMB int
param vnetName string
param isPrivate bool

resource plan 'Microsoft.Web/serverfarms@2023-12-01' = {
  name: 'plan-${name}'
  location: location
  kind: 'functionapp'
  sku: { name: 'FC1', tier: 'FlexConsumption' }
  properties: { reserved: true }
}

resource app 'Microsoft.Web/sites@2023-12-01' = {
  name: name
  location: location
  kind: 'functionapp,linux'
  identity: { type: 'UserAssigned', userAssignedIdentities: { '${identityId}': {} } }
  properties: {
    serverFarmId: plan.id
    httpsOnly: true
    publicNetworkAccess: isPrivate ? 'Disabled' : 'Enabled'
    virtualNetworkSubnetId: empty(vnetName) ? null : resourceId('Microsoft.Network/virtualNetworks/subnets', vnetName, 'apps')
    keyVaultReferenceIdentity: identityId
    siteConfig: { minTlsVersion: '1.2' }
    functionAppConfig: {
      runtime: { name: 'python', version: '3.14' }
      deployment: {
        storage: {
          type: 'blobContainer'
          value: packageUrl
          authentication: { type: 'UserAssignedIdentity', userAssignedIdentityResourceId: identityId }
        }
      }
      // The default, Recreate, ends running executions by force. This API version takes the property,
      // but Bicep's types for it do not have it.
      #disable-next-line BCP037
      siteUpdateStrategy: { type: 'RollingUpdate' }
      scaleAndConcurrency: {
        instanceMemoryMB: memoryMB
        maximumInstanceCount: maximumInstances
        alwaysReady: alwaysReady > 0 ? [{ name: 'http', instanceCount: alwaysReady }] : []
        // Python's default is 1, which would start an instance for each call in flight.
        triggers: { http: { perInstanceConcurrency: concurrency } }
      }
    }
  }
}

resource noPasswordDeployment 'Microsoft.Web/sites/basicPublishingCredentialsPolicies@2023-12-01' = {
  parent: app
  name: 'scm'
  properties: { allow: false }
}

module endpoint 'private-endpoint.bicep' = if (isPrivate) {
  name: 'endpoint-${name}'
  params: {
    location: location
    vnetName: vnetName
    targetId: app.id
    service: 'sites'
    zoneName: 'privatelink.azurewebsites.net'
  }
}

output id string = app.id
output name string = app.name
output url string = 'https://${app.properties.defaultHostName}'
output mcpUrl string = 'https://${app.properties.defaultHostName}/runtime/webhooks/mcp'
