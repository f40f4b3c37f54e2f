// One server on the official TypeScript SDK, served in each transport mode at /MODE/mcp.
import { randomUUID } from "node:crypto";
import { createServer } from "node:http";
import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StreamableHTTPServerTransport } from "@modelcontextprotocol/sdk/server/streamableHttp.js";
import { z } from "zod";

const orders = { stateful: [], stateless: [], json: [] };
const sessions = new Map();
const text = (text) => ({ type: "text", text });
const data = (value) => ({ content: [text(JSON.stringify(value))], structuredContent: value });
const order = z.object({ id: z.number().int().refine((id) => id !== 13), note: z.string().nullish() });

function buildServer(mode) {
  const server = new McpServer({ name: "shop", version: "1" }, { capabilities: { logging: {} } });
  server.registerTool(
    "get_order",
    { description: "Return one order.", inputSchema: { id: z.number().int() }, outputSchema: order.shape },
    async ({ id }, extra) => {
      await extra.sendNotification({ method: "notifications/message", params: { level: "info", data: "Looking." } });
      return data({ id, note: null });
    },
  );
  server.registerTool(
    "place",
    { description: "Place an order, and count them.", inputSchema: { order }, outputSchema: { result: z.number() } },
    async ({ order }) => {
      orders[mode].push(order);
      if (order.note === "crash") throw new Error("The printer is on fire.");
      return data({ result: order.note === "invalid-result" ? "many" : orders[mode].length });
    },
  );
  server.registerTool("photos.get", { description: "Return a caption and a picture." }, async () => ({
    content: [text("A parcel."), { type: "image", data: "iVBORw==", mimeType: "image/png" }],
  }));
  server.registerTool("numbers", { description: "Return many numbers." }, async () => {
    const result = [...Array(50).keys()];
    return { content: result.map((number) => text(String(number))), structuredContent: { result } };
  });
  return server;
}

const http = createServer(async (request, response) => {
  const mode = request.url.split("/")[1];
  if (mode === "reset-sessions") {
    sessions.clear();
    return response.end();
  }
  let transport = sessions.get(request.headers["mcp-session-id"]);
  if (!transport) {
    // So an unknown session gets the SDK's own rejection, a 400.
    transport = new StreamableHTTPServerTransport({
      sessionIdGenerator: mode === "stateless" ? undefined : randomUUID,
      enableJsonResponse: mode === "json",
      onsessioninitialized: (id) => sessions.set(id, transport),
    });
    await buildServer(mode).connect(transport);
  }
  await transport.handleRequest(request, response);
});
http.listen(0, "127.0.0.1", () => console.log(`http://127.0.0.1:${http.address().port}/`));
