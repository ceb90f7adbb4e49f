const fs = require("fs");
const vscode = require("vscode");

const log = (message) => fs.appendFileSync(process.env.TEST_DAP_LOG, JSON.stringify(message) + "\n");

exports.activate = () => {
  vscode.debug.registerDebugAdapterDescriptorFactory("debugpy", {
    createDebugAdapterDescriptor: ({ configuration: { connect, debugAdapterPath } }) =>
      connect
        ? new vscode.DebugAdapterServer(connect.port, connect.host)
        : new vscode.DebugAdapterExecutable(process.env.TEST_PYTHON, [debugAdapterPath]),
  });
  vscode.debug.registerDebugAdapterTrackerFactory("debugpy", {
    createDebugAdapterTracker: () => ({ onDidSendMessage: log, onWillReceiveMessage: log }),
  });
  log({ event: "activated" });
};
