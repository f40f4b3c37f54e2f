// The app's settings and its built-in authentication. A deployment can stop after any step, so the new
// lock always goes on before the old one comes off:
//
//   to Entra:  sign-in on    ->  settings drop the key
//   to a key:  settings ask for the key  ->  sign-in off
//
// The settings are one write, so the webhook is anonymous only while the app itself checks tokens too.
param appName string
param useEntra bool
param keyRoles string
param clientId string
param allowedClients array
param identityClientId string
param storageEndpoints object
param table string
param release string
param encryptionKeyReference string
param insightsName string

@secure()
param appSettings object

@description('Any name here stops the deployment: remove it from appSettings.')
@allowed([''])
#disable-next-line no-unused-params
param reservedNamesInAppSettings string

resource app 'Microsoft.Web/sites@2023-12-01' existing = {
  name: appName
}

resource insights 'Microsoft.Insights/components@2020-02-02' existing = {
  name: insightsName
}

var withKey = {
  AzureFunctionsJobHost__extensions__mcp__system__webhookAuthorizationLevel: 'System'
  TOOLCRIB_AUTH: 'key'
  TOOLCRIB_KEY_ROLES: keyRoles
}

var withEntra = {
  AzureFunctionsJobHost__extensions__mcp__system__webhookAuthorizationLevel: 'Anonymous'
  TOOLCRIB_AUTH: 'entra'
  TOOLCRIB_TENANT_ID: tenant().tenantId
  TOOLCRIB_AUDIENCE: '${clientId},api://${clientId}'
  TOOLCRIB_ALLOWED_CLIENTS: join(allowedClients, ',')
  WEBSITE_AUTH_AAD_ALLOWED_TENANTS: tenant().tenantId
  WEBSITE_AUTH_PRM_DEFAULT_WITH_SCOPES: 'api://${clientId}/user_impersonation'
  OVERRIDE_USE_MI_FIC_ASSERTION_CLIENTID: identityClientId
}

module signInOn 'sign-in-on.bicep' = if (useEntra) {
  name: 'sign-in-on-${appName}'
  params: { appName: appName, entraClientId: clientId, allowedClients: allowedClients }
}

resource settings 'Microsoft.Web/sites/config@2023-12-01' = {
  parent: app
  name: 'appsettings'
  properties: union(appSettings, useEntra ? withEntra : withKey, {
    AzureWebJobsStorage__credential: 'managedidentity'
    AzureWebJobsStorage__clientId: identityClientId
    AzureWebJobsStorage__blobServiceUri: storageEndpoints.blob
    AzureWebJobsStorage__queueServiceUri: storageEndpoints.queue
    AzureWebJobsStorage__tableServiceUri: storageEndpoints.table
    TOOLCRIB_TABLE: table
    TOOLCRIB_RELEASE: release
    TOOLCRIB_ENCRYPTION_KEY: encryptionKeyReference
    AZURE_CLIENT_ID: identityClientId
    APPLICATIONINSIGHTS_CONNECTION_STRING: insights.properties.ConnectionString
    // The host reads this, and so does Azure Monitor's exporter in the worker.
    APPLICATIONINSIGHTS_AUTHENTICATION_STRING: 'ClientId=${identityClientId};Authorization=AAD'
    PYTHON_APPLICATIONINSIGHTS_ENABLE_TELEMETRY: 'true'
  })
  dependsOn: [signInOn]
}

// Leaving it out would not do: a deployment keeps whatever it does not mention.
resource signInOff 'Microsoft.Web/sites/config@2023-12-01' = if (!useEntra) {
  parent: app
  name: 'authsettingsV2'
  properties: {
    platform: { enabled: false }
    globalValidation: { requireAuthentication: false, unauthenticatedClientAction: 'AllowAnonymous' }
  }
  dependsOn: [settings]
}
