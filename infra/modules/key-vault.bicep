// The vault of TOOLCRIB_ENCRYPTION_KEY, shared by every release as the store is.
// The postprovision hook creates the secret, because a template would overwrite it on every deployment.
param name string
param location string
param appPrincipalId string

var secretsUser = '4633458b-17de-408a-b874-0445c86b69e6'
var keyName = 'toolcrib-encryption-key'

resource vault 'Microsoft.KeyVault/vaults@2023-07-01' = {
  name: name
  location: location
  properties: {
    tenantId: tenant().tenantId
    sku: { family: 'A', name: 'standard' }
    enableRbacAuthorization: true
    enableSoftDelete: true
  }
}

resource reader 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  scope: vault
  name: guid(vault.id, appPrincipalId, secretsUser)
  properties: {
    roleDefinitionId: subscriptionResourceId('Microsoft.Authorization/roleDefinitions', secretsUser)
    principalId: appPrincipalId
    principalType: 'ServicePrincipal'
  }
}

output keyResourceId string = '${vault.id}/secrets/${keyName}'
// Without a version, so that a rotation reaches every release.
output keyReference string = '@Microsoft.KeyVault(VaultName=${vault.name};SecretName=${keyName})'
