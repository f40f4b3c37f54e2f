// On the resource group, since Bicep cannot scope an assignment to a resource of unknown type.
// The role reads availability statuses and nothing else.
param roleId string
param principalId string

resource reader 'Microsoft.Authorization/roleAssignments@2022-04-01' = {
  name: guid(resourceGroup().id, principalId, roleId)
  properties: { roleDefinitionId: roleId, principalId: principalId, principalType: 'ServicePrincipal' }
}
